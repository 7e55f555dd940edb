"""From the return addresses on a stack to named frames."""

import contextlib
import struct
from collections.abc import Sequence

from faultbox.linux.procfs import ProcFS
from faultbox.linux.symbols import AddressSpace
from faultbox.model.observations import Frame

SCANNED = 16
CHAINED = 16
_GO_STACK_REACH = 4096


def name_frames(
    space: AddressSpace, instruction: int, scanned: Sequence[int], chained: Sequence[int]
) -> tuple[Frame, ...]:
    """`scanned` are words from the top of the stack, and `chained` come from frame pointers."""
    top = [*space.frames(instruction), *(space.frames(scanned[0]) if scanned else ())]
    # Go always keeps frame pointers, so its scan would only add stale addresses.
    rest = chained if any(frame.is_go for frame in top) else (*scanned[1:], *chained)
    return (*top, *(frame for address in rest if address for frame in space.frames(address)))


def read_stack(
    proc: ProcFS, thread: int, space: AddressSpace, stack: int, frame: int | None
) -> tuple[list[int], list[int]]:
    """The scanned and chained addresses of a blocked thread, as bpf/sites.h finds them."""
    words = _words(proc, thread, stack, SCANNED)
    scanned = [word if space.is_code(word) else 0 for word in words]
    if frame is None:
        pairs = zip(words, scanned[1:], strict=False)
        saved = (
            n for n, (up, code) in enumerate(pairs) if code and 0 < up - stack < _GO_STACK_REACH
        )
        frame = next((stack + 8 * n for n in saved), 0)
    chained: list[int] = []
    while len(chained) < CHAINED and len(pair := _words(proc, thread, frame, 2)) == 2:
        if not space.is_code(pair[1]):
            break
        frame = pair[0]
        chained.append(pair[1])
    return scanned, chained


def is_allocator_key(space: AddressSpace | None, instruction: int, buffer: int) -> bool:
    """For an 8-byte non-blocking getrandom: glibc's fills a variable of its own."""
    image = space and space.image_of(buffer)
    return bool(space and image and image == space.image_of(instruction))


def _words(proc: ProcFS, thread: int, address: int, count: int) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        raw = proc.read_memory(thread, address, 8 * count)
        return struct.unpack_from(f"={len(raw) // 8}Q", raw)
    return ()
