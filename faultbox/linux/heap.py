"""Tunes this process's allocator."""

import ctypes

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps the megabytes that a branch of
    parallel() once took from it. Call it before threads start. Other C libraries need nothing."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
