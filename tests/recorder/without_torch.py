"""A rank that has no world of torch's, and calls the recorder's hook as the NCCL plugin does."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path


def make_communicator():
    """The plugin has the hook run as a pending call, and clears whatever it raises."""

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def pending(_):
        try:
            sys._commsan_on_nccl(1, 2, "nccl:1f")
        except BaseException as error:
            print("lost", repr(error))
        ran.append(True)
        return 0

    ran = []
    ctypes.pythonapi.Py_AddPendingCall(pending, None)
    while not ran:
        time.sleep(0.001)


def sleeps():
    make_communicator()
    make_communicator()
    while not Path("go").exists():
        time.sleep(0.05)


def raises():
    make_communicator()
    raise ValueError("no batch")


def segfaults():
    make_communicator()
    ctypes.string_at(0)


def exits():
    make_communicator()
    sys.exit(3)


def exits_at_once():
    make_communicator()
    os._exit(4)


def forks():
    make_communicator()
    for is_a_rank in (False, True):
        if not (child := os.fork()):
            if is_a_rank:
                sys._commsan_on_nccl(0, 2, "nccl:1f")
            sys.exit(5)
        os.waitpid(child, 0)


def has_no_spool():
    os.rmdir("spool")
    make_communicator()


def is_interrupted():
    """The signal comes as the recorder imports a module, or as it opens its ring."""
    number, moment = getattr(signal, sys.argv[2]), sys.argv[3]
    sent = []

    def on_alarm(number, frame):
        raise TimeoutError("the job's own")

    def audit(event, arguments):
        if event in ("import", "open") and str(arguments[0]).endswith(moment) and not sent:
            sent.append(True)
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, on_alarm)
    sys.addaudithook(audit)
    try:
        make_communicator()
        time.sleep(0.001)
    except (KeyboardInterrupt, TimeoutError) as error:
        print(type(error).__name__)


def imports_torch_later():
    make_communicator()
    assert "torch" not in sys.modules
    import traceback

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=0, world_size=1)
    dist.all_reduce(torch.ones(3))

    def compiler(frame, *_):
        raise LookupError(frame.f_code.co_name)

    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    set_compiler(compiler)
    try:
        sys._commsan_on_nccl(1, 2, "nccl:1f")
        traceback.TracebackException(ValueError, ValueError(), None)
        exits()
    except LookupError as first_offered:
        set_compiler(None)
        print(first_offered)
    dist.destroy_process_group()  # or Gloo's thread may free the tensor at shutdown, and abort


globals()[sys.argv[1]]()
if "torch" in sys.modules:
    print("has torch")
