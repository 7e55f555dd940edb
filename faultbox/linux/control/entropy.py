"""Kernel entropy that follows from the test's seed."""

import errno
import struct
from collections.abc import Callable
from functools import partial

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.control.clock import out_of_reach
from faultbox.linux.seccomp import Condition
from faultbox.linux.transfers import Buffer, Transfer
from faultbox.linux.watch import vdso
from faultbox.linux.watch.feed import ENTROPY_DEVICES, ask_about
from faultbox.linux.watch.watch import STARTS, is_start
from faultbox.model.errors import InjectionError
from faultbox.model.families import FAMILIES

_AT_RANDOM, _AT_RANDOM_BYTES = 25, 16
_LARGEST_DRAW = 32 << 20


class SeededEntropy:
    """A `Claimant`. Every draw is answered here, so no device can run dry."""

    conditions = frozenset((*STARTS, *map(Condition, ("getrandom", *FAMILIES["read"]))))
    entries = (
        *(ask_about(name) for name in ("getrandom", *(start.syscall for start in STARTS))),
        *(ask_about(name, device) for name in FAMILIES["read"] for device in ENTROPY_DEVICES),
    )

    def __init__(
        self,
        draw: Callable[[str, int], bytes],
        carrier: Carrier,
        on_error: Callable[[InjectionError], None],
    ) -> None:
        """`draw` gives the next bytes of a named stream."""
        self._draw = draw
        self._carrier = carrier
        self._on_error = on_error
        self._at_start = draw("start", _AT_RANDOM_BYTES)

    def before(self, question: Question) -> bool:
        proc, thread = self._carrier.proc, question.call.thread
        if is_start(question):
            try:
                # The patch also keeps programs from using the vDSO's own generator.
                vdso.patch_new_program(proc, thread)
                vector = dict(struct.iter_unpack("=QQ", proc.read(f"{thread}/auxv")))
                proc.write_memory(thread, vector[_AT_RANDOM], self._at_start)
            except vdso.UNMAPPED:
                pass  # The process is gone.
            except OSError as error:
                self._on_error(out_of_reach("entropy", error))
        return False

    def claim(self, question: Question) -> Callable[[], None] | None:
        call = question.call
        is_device = call.syscall in FAMILIES["read"] and call.paths[0] in ENTROPY_DEVICES
        return partial(self._fill, question) if is_device or call.syscall == "getrandom" else None

    def _fill(self, question: Question) -> None:
        proc, call, filled = self._carrier.proc, question.call, 0
        try:
            is_plain = call.syscall == "getrandom"
            buffers = (
                [Buffer(*question.args[:2])] if is_plain else Transfer(proc, question).buffers()
            )
            for address, length in buffers:
                if length := min(length, _LARGEST_DRAW - filled):
                    # One stream a length, so that a library's draws do not shift the program's.
                    proc.write_memory(call.thread, address, self._draw(str(length), length))
                    filled += length
        except (OSError, OverflowError) as error:
            if isinstance(error, PermissionError):
                self._on_error(out_of_reach("entropy", error))
            self._carrier.answer(question.id, errno.EFAULT)
        else:
            self._carrier.answer(question.id, 0, filled)
