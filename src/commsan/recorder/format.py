"""The layout of a recording, which docs/recordings.md describes. Readers import it too."""

import struct

VERSION = 1
RING_MAGIC = b"commsanR"
RING_SUFFIX = ".ring"
NCCL_SUFFIX = ".nccl"  # the NCCL plugin's ring
KERNELS_SUFFIX = ".kernels"  # its second ring, with the times of kernels
FAULT_SUFFIX = ".fault"  # faulthandler's output, beside the ring
TERM_SUFFIX = ".term"  # the stack at which SIGTERM found the rank
BROKEN_SUFFIX = ".broken"  # why a process has no ring

HEADER = struct.Struct("<8sII")  # magic, version, slots
WORD = struct.Struct("<Q")
HEARTBEAT_AT = 16  # the time of the sampler's last tick
REQUEST_AT = 24  # the supervisor increments this to ask for a Flight Recorder dump
LAST_REQUEST_AT = 32  # the same, when it is about to stop the job
BUSY_AT = 40  # from the NCCL plugin: a bit for each communicator that has a kernel running
HEADER_BYTES = 64

# Every slot ends in its own number plus one, so a reader can tell new from old and unwritten.
SLOT = struct.Struct("<BxHIIQQI")  # kind, subject, signature, stack, value, monotonic time, stamp
SUBJECT_IDS = 0xFFFF  # more than two segments can define
TEXT_BYTES = 26
TEXT = struct.Struct(f"<BB{TEXT_BYTES}sI")  # kind, length, part of a JSON event, stamp
STAMP_MASK = 0xFFFFFFFF

RING_SLOTS = 1 << 18
SEGMENT_SLOTS = 1 << 15

CHECKPOINT = 1  # starts a segment, which can be read without any before it
ISSUE = 2  # value: the operation's sequence number in its lane, or 0 where that is not known yet
ISSUE_NATIVE = 3  # the same from C++, whose waits are not seen
DONE = 4  # value here and below: the slot of the operation's issue
FAILED = 5
HANDED_OVER = 6  # a future now stands for the handle, so no wait will be seen
REFUSED = 7  # torch raised instead of issuing it, so its sequence number is used again
TEXT_START = 8
TEXT_MORE = 9
TEXT_END = 10  # an event that fits one slot is a TEXT_START and an empty TEXT_END
# These only tell the time. They are not the rank's activity, and refer to no operation.
STEP_ENDED = 11  # value: its number
BACKWARD_ENDED = 12  # so have the calls that DDP and its hooks issued in it
BUFFERS_SYNCED = 13  # DDP's broadcasts before a forward pass have ended
SAMPLE = 14  # the main thread's stack; value: its nanoseconds without a processor, in all
COLLECTED = 1  # in a sample's signature: a full garbage collection has ended since the last
# These two follow each other as an operation's kernel ends, in a ring of their own.
KERNEL_LAUNCHED = 15  # like ISSUE, but numbered among all of its communicator's launches
# value and time: its start and end by the GPU's timer; signature: the host's microseconds from the
# launch until NCCL told of the end
KERNEL_RAN = 16
# The bits in place of its stack.
MAY_BE_REPLAYED = 1  # CUDA may have told of the launch, long after the call
ON_DEFAULT_STREAM = 2  # so the job's computing waits for it

# In place of a stack, DONE has the wait's microseconds plus one, or 0 if it began with the issue.
LONGEST_WAIT = 0xFFFFFFFF
NO_WAIT = 1

# The letters in the "marks" of a fingerprint event.
PICKLED = "p"  # the bytes are those of a Python object
MAYBE_OVERWRITTEN = "d"  # the job was free to overwrite the result before it was read
UNORDERED = "u"  # threads raced in this lane, so the backend may have seen another order

ANY_SOURCE = -1
INIT_GROUP = "@init"
CREATION_GROUP = "@create"
