"""Makes a process's wall-clock reads visible, by patching its private copy of the vDSO.

The vDSO answers without entering the kernel, so no tracepoint or filter sees it. Trampolines in
its unused tail turn wall-clock reads into syscalls. Monotonic reads are many and harmless, so they
stay in user space, and are counted in the eight spare bytes at the top of the first stack.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import msgspec

from faultbox.linux.procfs import GONE, ProcFS

# In the fourth argument of a trampoline's syscall. The next two hold the frame and stack pointers.
MARK = 0x7D50C10C
WALL_CLOCKS = (0, 5, 8, 11)
MONOTONIC_CLOCKS = (1, 4, 6, 7, 9)
# A process that is ending has no areas left to look up.
UNMAPPED = (*GONE, KeyError)
_SIGNATURE = b"faultbox"
_ENTRIES = ("clock_gettime", "gettimeofday", "time", "getrandom")
_AREA = re.compile(rb"^(\w+)-(\w+) .* \[(vdso|stack)\]$", re.MULTILINE)
_DYNSYM, _SYMBOL_SIZE = 11, 24
_AT_SYSINFO_EHDR = 33
# After the signature and the counter's address.
_CLOCK_AT = 16
# Multiplying by this and dropping 90 bits divides a signed 64-bit number by a billion.
_BILLIONTH = 2**90 // 10**9 + 1


class UnpatchableError(Exception):
    """The message says why."""


class ClockWord(NamedTuple):
    """A controlled wall clock: what is added to the real time, or the time that it stays at."""

    nanoseconds: int
    frozen: bool


class Layout(msgspec.Struct, frozen=True):
    """This kernel's vDSO. All positions are offsets into it."""

    # Where each function starts.
    entries: dict[str, int]
    # Where each of its symbols keeps that value.
    slots: dict[int, str]
    tail: int
    image: bytes


@cache
def layout() -> Layout:
    """Raises UnpatchableError, having tried a harmless write to our own copy."""
    if os.uname().machine != "x86_64":
        raise UnpatchableError(f"there are no trampolines for {os.uname().machine}")
    try:
        with contextlib.closing(ProcFS.own()) as proc, open_memory(proc, os.getpid()) as memory:
            start, end = areas(proc, os.getpid())["vdso"]
            image = os.pread(memory, end - start, start)
            os.pwrite(memory, image[-1:], end - 1)
    except (OSError, KeyError) as error:
        raise UnpatchableError(f"the kernel does not let it be written ({error})") from error
    found = _parse(image)
    if found.tail + len(trampolines(found, 1, ClockWord(0, False))[0]) > len(image):
        raise UnpatchableError("it has no room for trampolines")
    return found


def areas(proc: ProcFS, pid: int) -> dict[str, tuple[int, int]]:
    rows = _AREA.findall(proc.read(f"{pid}/maps"))
    return {name.decode(): (int(start, 16), int(end, 16)) for start, end, name in rows}


@contextlib.contextmanager
def open_memory(proc: ProcFS, pid: int) -> Iterator[int]:
    memory = proc.open(f"{pid}/mem", os.O_RDWR)
    try:
        yield memory
    finally:
        os.close(memory)


def patch_new_program(proc: ProcFS, pid: int, clock: ClockWord | None = None) -> None:
    """For a process that has not yet looked up the vDSO's symbols. Does nothing a second time."""
    found, mapped = layout(), areas(proc, pid)
    if "vdso" not in mapped:
        return
    base = mapped["vdso"][0]
    with open_memory(proc, pid) as memory:
        if _is_patched(memory, base):
            return
        code, starts = trampolines(found, mapped["stack"][1] - 8, clock)
        os.pwrite(memory, code, base + found.tail)
        for slot, name in found.slots.items():
            os.pwrite(memory, struct.pack("=Q", starts[name]), base + slot)


def set_clock(proc: ProcFS, pid: int, clock: ClockWord) -> None:
    """One aligned word, so that no reader sees half of it."""
    base = areas(proc, pid)["vdso"][0]
    with open_memory(proc, pid) as memory:
        if _is_patched(memory, base):
            os.pwrite(
                memory, struct.pack("=q", clock.nanoseconds), base + layout().tail + _CLOCK_AT
            )


def take_monotonic_count(proc: ProcFS, pid: int) -> int | None:
    """The reads since this was last asked; None if the process's vDSO is not patched."""
    mapped = areas(proc, pid)
    if "vdso" not in mapped:
        return 0
    with open_memory(proc, pid) as memory:
        if not _is_patched(memory, mapped["vdso"][0]):
            return None
        counter = int.from_bytes(
            os.pread(memory, 8, mapped["vdso"][0] + layout().tail + 8), "little"
        )
        count = int.from_bytes(os.pread(memory, 8, counter), "little") if counter else 0
        if count:
            os.pwrite(memory, bytes(8), counter)
        return count


def is_hidden(proc: ProcFS, pid: int) -> bool:
    """Whether the vDSO's address is gone from the vector on the process's stack."""
    vector = proc.read(f"{pid}/auxv")
    given = dict(struct.iter_unpack("=QQ", vector)).get(_AT_SYSINFO_EHDR)
    if not given:
        return True
    start, end = areas(proc, pid)["stack"]
    top = proc.read_memory(pid, max(start, end - (4 << 20)), min(end - start, 4 << 20))
    return struct.pack("=QQ", 1, given) in top


def trampolines(
    found: Layout, counter: int, clock: ClockWord | None = None
) -> tuple[bytes, dict[str, int]]:
    """The code for the tail, and where each function now starts."""
    code = bytearray(_SIGNATURE + struct.pack("=Qq", counter, clock.nanoseconds if clock else 0))
    starts = {}

    def here() -> int:
        return found.tail + len(code)

    def jump(opcode: str, target: int) -> None:
        code.extend(bytes.fromhex(opcode))
        code.extend(struct.pack("=i", target - here() - 4))

    def emit(text: str, *operands: int) -> None:
        code.extend(bytes.fromhex(text) + struct.pack(f"={len(operands)}I", *operands))

    def split_seconds() -> None:
        """Of rax, into rax and rdx. On older Intel CPUs, idiv costs more than a native time()."""
        emit("4889c1 48b8", _BILLIONTH & 0xFFFFFFFF, _BILLIONTH >> 32)  # mov rcx, rax; mov rax, ...
        emit("48f7e9 48c1fa1a")  # imul rcx; sar rdx, 26
        emit("480fbae13f 4883d200")  # bt rcx, 63; adc rdx, 0
        emit("4889d0 4869d2", 2**32 - 10**9)  # mov rax, rdx; imul rdx, rdx, -1e9
        emit("4801ca")  # add rdx, rcx

    enter = here()
    emit("4989e8 4989e1 41ba", MARK)  # mov r8, rbp; mov r9, rsp; mov r10d, MARK
    emit("0f05 4531d2 c3")  # syscall; xor r10d, r10d; ret
    for name, number in (("gettimeofday", 96), ("time", 201), ("draw", 318), ("wall", 228)):
        starts[name] = here()
        emit("b8", number)  # mov eax, number
        jump("e9", enter)

    # Refusing the query for its parameters makes libc and Go use the syscall.
    starts["getrandom"] = here()
    emit("4983f8ff")  # cmp r8, -1
    jump("0f85", starts["draw"])  # jne
    emit("48c7c0daffffff c3")  # mov rax, -ENOSYS; ret

    original = found.entries["clock_gettime"]
    if clock:
        # Takes a clock in edi. Gives seconds in rax and nanoseconds in rdx, and keeps r8 and r9.
        now = here()
        if clock.frozen:
            emit("31c0")  # xor eax, eax
        else:
            # The alarm clock tells the same time, but reading it fails on a machine with no RTC.
            emit("83ff08 7502 31ff")  # cmp edi, 8; jne over; xor edi, edi
            emit("4150 4151 4883ec10 4889e6")  # push r8; push r9; sub rsp, 16; mov rsi, rsp
            jump("e8", original)  # call
            emit("58 5a 4159 4158")  # pop rax; pop rdx; pop r9; pop r8
            emit("4869c0", 10**9)  # imul rax, rax, 1e9
            emit("4801d0")  # add rax, rdx
        jump("480305", found.tail + _CLOCK_AT)  # add rax, [rip + ...]
        split_seconds()
        emit("c3")  # ret

        starts["wall"] = here()
        emit("4989f0")  # mov r8, rsi
        jump("e8", now)
        emit("498900 49895008 31c0 c3")  # mov [r8], rax; mov [r8+8], rdx; xor eax, eax; ret

        precisely = here()
        jump("e8", now)
        store = here()
        emit("4d85c0 7403 498900 c3")  # test r8, r8; jz over; mov [r8], rax; ret

        starts["time"] = here()
        emit("4989f8 31ff")  # mov r8, rdi; xor edi, edi
        if clock.frozen:
            jump("e9", precisely)
        else:
            # The kernel's own time() is far quicker than a clock, and does for whole seconds.
            jump("488b05", found.tail + _CLOCK_AT)  # mov rax, [rip + ...]
            split_seconds()
            jump("0f85", precisely)  # jnz, on the remainder
            emit("4150 50 50")  # push r8; push rax; push rax
            jump("e8", found.entries["time"])
            emit("5a 5a 4158 4801d0")  # pop rdx; pop rdx; pop r8; add rax, rdx
            jump("e9", store)

        starts["gettimeofday"] = here()
        emit("4989f8 4989f1 31ff")  # mov r8, rdi; mov r9, rsi; xor edi, edi
        jump("e8", now)
        emit("4d85c0 7412 498900")  # test r8, r8; jz to the zone; mov [r8], rax
        emit("89d0 31d2 b9", 1000)  # mov eax, edx; xor edx, edx; mov ecx, 1000
        emit("f7f1 49894008")  # div ecx; mov [r8+8], rax
        emit("31c0 4d85c9 7403 498901 c3")  # xor eax, eax; test r9, r9; jz over; mov [r9], rax; ret

    starts["clock_gettime"] = here()
    emit("83ff0b")  # cmp edi, 11
    jump("0f87", original)  # ja
    emit("b8", sum(1 << clock for clock in WALL_CLOCKS))
    emit("0fa3f8")  # bt eax, edi
    jump("0f82", starts["wall"])  # jc
    if counter:
        emit("b8", sum(1 << clock for clock in MONOTONIC_CLOCKS))
        emit("0fa3f8")
        jump("0f83", original)  # jnc
        emit("48b8", counter & 0xFFFFFFFF, counter >> 32)  # mov rax, counter
        emit("f048ff00")  # lock inc qword [rax]
    jump("e9", original)
    return bytes(code), starts


def _is_patched(memory: int, base: int) -> bool:
    if not (found := os.pread(memory, len(_SIGNATURE), base + layout().tail)):
        raise ProcessLookupError
    return found == _SIGNATURE


def _parse(image: bytes) -> Layout:
    (table,), (size, count) = (
        struct.unpack_from("=Q", image, 40),
        struct.unpack_from("=HH", image, 58),
    )
    sections = [struct.unpack_from("=4xI16xQQI", image, table + size * n) for n in range(count)]
    _, symbols, length, link = next(each for each in sections if each[0] == _DYNSYM)
    names = image[sections[link][1] :]
    entries, slots = {}, {}
    for symbol in range(symbols, symbols + length, _SYMBOL_SIZE):
        name_at, value = struct.unpack_from("=I4xQ", image, symbol)
        name = names[name_at:].partition(b"\0")[0].decode().removeprefix("__vdso_")
        if name in _ENTRIES:
            entries[name], slots[symbol + 8] = value, name
    used = max(table + size * count, *(offset + length for _, offset, length, _ in sections))
    tail = (used + 15) // 16 * 16
    if image[tail:].startswith(_SIGNATURE):
        raise UnpatchableError("Faultbox is itself being watched")
    return Layout(entries, slots, tail, image)
