"""Tunes this process's allocator and garbage collector. It is light: `--help` imports it."""

import atexit
import contextlib
import gc
from collections.abc import Iterator

_M_ARENA_MAX = -8
_OBJECTS_AT_START = 100_000
_RUNS_BETWEEN_COLLECTIONS = 10


def skip_last_collection() -> None:
    """The one at exit, which takes as long as two tests."""
    atexit.register(gc.freeze)


def postpone_first_collection() -> None:
    """Imports make many objects and no garbage. Searching them for some takes as long as a test."""
    usual = gc.get_threshold()

    def restore(*_: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(restore)

    gc.callbacks.append(restore)
    gc.set_threshold(_OBJECTS_AT_START)


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps the megabytes that a branch of
    parallel() once took from it. Call it before threads start."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


@contextlib.contextmanager
def sparing_what_exists() -> Iterator[None]:
    """Collections pass over modules and the spec, which makes them quick."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_garbage_when_due(run_number: int) -> None:
    """Each run leaves cycles, which Python alone would keep for hundreds of runs, and gaps in the
    heap, which glibc would keep for good."""
    if run_number % _RUNS_BETWEEN_COLLECTIONS == 0:
        gc.collect()
        _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    """Other C libraries need nothing."""
    import ctypes

    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
