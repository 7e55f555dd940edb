"""Carries a running process's calls: through its shim if it has one, and otherwise by ptrace."""

import errno
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from faultbox.linux import inspection
from faultbox.linux.carrier import Decider, Question
from faultbox.linux.process_tree import ProcessTree
from faultbox.linux.procfs import ProcFS
from faultbox.linux.shim_link import REPLY_TIMEOUT, ShimLink
from faultbox.linux.wire import Report
from faultbox.model.calls import TableEntry
from faultbox.model.errors import FaultboxError, InjectionError
from faultbox.targets.attach.finder import NEEDS_PTRACE, AttachError
from faultbox.targets.launcher import LocalShim

# Above any id that a link uses: which link a question came from.
_LINK_SHIFT = 64


class AttachedCarrier:
    """A `Carrier`. The tracer is a process of its own that exists only while a rule needs it."""

    def __init__(
        self,
        name: str,
        tree: ProcessTree,
        service: ProcessTree,
        on_error: Callable[[FaultboxError], None],
    ) -> None:
        self.decider: Decider | None = None
        self._name = name
        self._tree = tree
        self._service = service
        self._on_error = on_error
        self._changing = threading.RLock()
        self._shim: _Leg | None = None
        self._filtered: frozenset[str] = frozenset()
        self._tracer: tuple[LocalShim, _Leg] | None = None
        self._legs: list[_Leg] = []
        self.with_descriptor: frozenset[str] = frozenset()

    @staticmethod
    def busy(name: str) -> AttachError:
        return AttachError(
            f'another Faultbox run is attached to "{name}"', "Wait for it to end, or stop it."
        )

    @property
    def proc(self) -> ProcFS:
        return self._tree.proc

    @property
    def is_wrapped(self) -> bool:
        return self._shim is not None

    def join_shim(self, channel: socket.socket) -> None:
        link = ShimLink(channel, self._name, self._broke)
        self._shim = self._open_leg(link, self._tree.outer_id)
        self._filtered = link.hello.result().filtered

    def set_table(self, entries: Sequence[TableEntry], spared: Sequence[bytes]) -> dict[str, int]:
        with self._changing:
            self.with_descriptor = frozenset(e.syscall for e in entries if e.needs_descriptor)
            filtered = [entry for entry in entries if entry.syscall in self._filtered]
            traced = [entry for entry in entries if entry.syscall not in self._filtered]
            if self._shim:
                self._request(self._shim, lambda link: link.set_table(filtered, spared))
            if traced and not self._tracer:
                self._start_tracer()
            if self._tracer:
                self._request(self._tracer[1], lambda link: link.set_table(traced, spared))
            if not traced:
                self._stop_tracer()
            return self._counts()

    def sync(self) -> dict[str, int]:
        with self._changing:
            for leg in (self._shim, self._tracer and self._tracer[1]):
                if leg:
                    self._request(leg, ShimLink.sync)
            return self._counts()

    def is_waiting(self, question_id: int) -> bool:
        number, own_id = divmod(question_id, 1 << _LINK_SHIFT)
        return self._legs[number].link.is_waiting(own_id)

    def proceed(self, question_id: int, hide_vdso_from: int = 0) -> None:
        number, own_id = divmod(question_id, 1 << _LINK_SHIFT)
        self._legs[number].link.proceed(own_id)

    def answer(self, question_id: int, error: int, value: int = 0) -> None:
        number, own_id = divmod(question_id, 1 << _LINK_SHIFT)
        self._legs[number].link.answer(own_id, error, value)

    def close(self) -> None:
        with self._changing:
            self._stop_tracer()
            if self._shim:
                self._shim.link.close()

    def _start_tracer(self) -> None:
        if self._service.has_ended:
            return
        arguments = ["--trace-below" if self._shim else "--trace", str(self._tree.root)]
        process = LocalShim(self._name, arguments, self._broke)
        try:
            self._tracer = (process, self._open_leg(process.link, lambda thread: thread))
        except FaultboxError:
            process.close()
            raise

    def _stop_tracer(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer[0].close()

    def _open_leg(self, link: ShimLink, outer_id: Callable[[int], int]) -> "_Leg":
        link.decider = leg = _Leg(self, link, len(self._legs), outer_id)
        self._legs.append(leg)
        link.listen()
        link.keep_alive()
        try:
            link.hello.result(REPLY_TIMEOUT)
        except (InjectionError, TimeoutError) as error:
            link.close()
            raise self._explain_refusal(link, error) from None
        return leg

    def _explain_refusal(self, link: ShimLink, error: Exception) -> FaultboxError:
        name, failure = self._name, link.failure
        if failure is None:
            return AttachError(f'the shim of "{name}" does not answer: {error}'.partition("\n")[0])
        if not failure.attempt:
            refused = AttachError(f'the shim of "{name}" serves only root', "Run Faultbox as root.")
            return self.busy(name) if failure.errno == errno.EBUSY else refused
        if failure.errno == errno.EBUSY:
            message = f'"{name}" is already being traced'
            return InjectionError(message, "Stop the debugger, strace or other run that traces it.")
        return InjectionError(f'"{name}": {failure}', NEEDS_PTRACE)

    def _request(self, leg: "_Leg", send: Callable[[ShimLink], dict[str, int]]) -> None:
        try:
            leg.counts = send(leg.link)
        except InjectionError:
            if not self._service.has_ended:
                raise

    def _counts(self) -> dict[str, int]:
        total = Counter(self._shim.counts if self._shim else {})
        for leg in self._legs[self.is_wrapped :]:
            total.update({name: n for name, n in leg.counts.items() if name not in self._filtered})
        return total

    def _broke(self, error: FaultboxError) -> None:
        """A refusal is explained where it is awaited, and a shim ends with its service."""
        hello = self._legs[-1].link.hello
        if hello.done() and not hello.exception() and not self._service.has_ended:
            self._on_error(error)


class _Leg:
    """One link's `Decider`. A wrapping shim is not ours, so what it says is checked."""

    def __init__(
        self, carrier: AttachedCarrier, link: ShimLink, number: int, outer_id: Callable[[int], int]
    ) -> None:
        self.link = link
        self.counts: dict[str, int] = {}
        self._carrier = carrier
        self._number = number
        self._outer_id = outer_id

    def asked(self, question: Question) -> None:
        carrier, call = self._carrier, question.call
        assert carrier.decider
        try:
            call.thread = self._outer_id(call.thread)
        except ProcessLookupError:
            if question.descriptor is not None:
                os.close(question.descriptor)
            self.link.proceed(question.id)
            return
        if question.unreadable:
            inspection.complete(carrier.proc, question, call.syscall in carrier.with_descriptor)
        question.id |= self._number << _LINK_SHIFT
        carrier.decider.asked(question)

    def reported(self, report: Report) -> None:
        assert self._carrier.decider
        self._carrier.decider.reported(report)
