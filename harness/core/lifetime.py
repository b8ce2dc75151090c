"""A child that must not outlive this process, even after SIGKILL."""

import ctypes
import signal

_SET_PARENT_DEATH_SIGNAL = 1
_prctl = ctypes.CDLL(None).prctl  # now, since a forked child should do little


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """Has the kernel signal the calling process when the thread that started it ends."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(number))
