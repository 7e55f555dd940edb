"""Tunes this process's allocator."""

import ctypes
import gc

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps the megabytes that a branch of
    parallel() once took from it. Call it before threads start. Other C libraries need nothing."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def release_garbage() -> None:
    """Each run leaves cycles, which Python alone would keep for hundreds of runs, and gaps in the
    heap, which glibc would keep for good."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
