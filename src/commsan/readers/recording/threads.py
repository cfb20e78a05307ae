"""Reads what the sampler has written of a quiet rank's threads."""

from commsan.model.recording import RecordedThread
from commsan.readers.recording.handlers import handler_of
from commsan.readers.recording.slots import Decoder, Event


def threads_of(sample: Event, decoder: Decoder) -> tuple[RecordedThread, ...]:
    # Parsing a stack's files is slow, and a rank that is at work has no wait to leave.
    may_wait = sample["idle"] or any(thread["waiting"] for thread in sample["threads"])
    return tuple(
        RecordedThread(
            is_main=thread["main"],
            frames=decoder.frames(thread["stack"]),
            waiting=tuple(filter(None, map(decoder.referenced_op, thread["waiting"]))),
            may_time_out=thread["may_time_out"],
            is_native=thread.get("native", False),
            handler=handler_of(decoder.whole_stack(thread["stack"]) if may_wait else ()),
        )
        for thread in sample["threads"]
    )
