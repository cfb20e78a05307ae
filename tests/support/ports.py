"""Ports for jobs that run side by side."""

import atexit
import collections
import socket

_KEPT = 64
_reserved = collections.deque()


def free_port():
    """Return a loopback port that the kernel will give to nobody else for a while.

    A job takes seconds to start listening, and a port that was merely free may be taken by then.
    This one stays bound and never listens, which still lets a server with SO_REUSEADDR have it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > _KEPT:
        _reserved.popleft().close()
    return holder.getsockname()[1]


@atexit.register
def _release():
    while _reserved:
        _reserved.pop().close()
