"""Gives the job back an interrupt that reached our code while Python ran it as a pending call."""

from __future__ import annotations

from ..writer.exceptions import is_from_signal_handler


class _Raiser:
    def __init__(self, error: BaseException) -> None:
        self._errors = [error]

    def __bool__(self) -> bool:
        raise self._errors.pop()


_raisers: list[_Raiser] = []  # Python's queue of pending calls holds no reference


def pass_on(error: BaseException) -> None:
    """Raise `error` in the job once the present pending call has ended, unless it is our own.

    Whatever a pending call of the plugin's raises is cleared. So this queues another, which Python
    does not start inside the first. `PyObject_IsTrue` has the signature that it takes.
    """
    if isinstance(error, Exception) and not is_from_signal_handler(error):
        return
    try:
        import ctypes
    except ImportError:
        raise error from None
    _raisers.append(_Raiser(error))
    python = ctypes.pythonapi
    python["Py_AddPendingCall"](python["PyObject_IsTrue"], ctypes.py_object(_raisers[-1]))
