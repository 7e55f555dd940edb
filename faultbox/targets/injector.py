"""Joins a service's rule engine to its carrier, and records what comes of it."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from faultbox.faults import globs
from faultbox.faults.coverage import DURABILITY, FilterTooNarrow
from faultbox.faults.engine import ArmedRule, Decision, RuleEngine
from faultbox.faults.parking import Parking
from faultbox.linux import syscalls
from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.transfers import Transfer
from faultbox.linux.wire import OWN_CALL, Report
from faultbox.model.errors import FaultboxError, InjectionError, SpecError
from faultbox.model.results import SyscallSummary
from faultbox.model.rules import ERRNOS, Allow, Delay, Deny, Hold, PowerCut, Short, SyscallRule
from faultbox.targets.gating import FileGate
from faultbox.targets.redirect import Redirector
from faultbox.targets.taps import Claimant, Tap
from faultbox.trace.log import EventLog

_CUT = PowerCut()
_FOR_EVER = 10**18


class Armed(msgspec.Struct):
    """Rules that were armed together."""

    rules: list[ArmedRule]
    # Once the window has closed, the filtered calls that the service made while it was open.
    calls: Counter[str] = msgspec.field(default_factory=Counter)


class Injector:
    def __init__(
        self,
        engine: RuleEngine,
        carrier: Carrier,
        filtered: frozenset[str],
        events: EventLog,
        on_error: Callable[[FaultboxError], None],
    ) -> None:
        self.engine = engine
        self._carrier = carrier
        self._filtered = filtered
        self._events = events
        self._on_error = on_error
        self._parking = Parking()
        self._changing = threading.Lock()
        self._taps: Sequence[Tap] = ()
        self._claimants: Sequence[Claimant] = ()
        self._redirector: Redirector | None = None
        self.on_power_cut: Callable[[], None] | None = None
        self._calls_before: Counter[str] = Counter()

    def serve(self, taps: Sequence[Tap], redirector: Redirector | None = None) -> None:
        self._redirector = redirector
        self._taps = [*taps, redirector] if redirector else taps
        self._claimants = [tap for tap in self._taps if isinstance(tap, Claimant)]
        # A service that is reused or wrapped has made calls before this test.
        self._calls_before = Counter(self._send_table())

    def withdraw(self) -> None:
        """Leaves a service that runs on with no rule and no call held back."""
        # Between two tests, connections are still redirected and the clock is still its own.
        self._taps = self._claimants
        self.disarm(Armed(list(self.engine.rules)))

    def arm(self, rules: Sequence[SyscallRule]) -> Armed:
        for rule in rules:
            self._check_can_fire(rule)
        with self._changing:
            armed = self.engine.arm(rules)
            try:
                counts = self._send_table()
            except SpecError:
                self.engine.disarm(armed)
                raise
        return Armed(armed, Counter(counts))

    def disarm(self, window: Armed) -> None:
        """Calls that the window's rules are still delaying go on at once."""
        with self._changing:
            self.engine.disarm(window.rules)
            try:
                window.calls = Counter(self._send_table()) - window.calls
            finally:
                self._parking.release(window.rules)

    def settle(self) -> None:
        if self.engine.rules:
            self._carrier.sync()

    def release(self) -> None:
        holding = [armed for armed in self.engine.rules if isinstance(armed.rule.action, Hold)]
        if not holding:
            raise SpecError(
                f'"{self.engine.service}" has no hold() rule armed, so nothing to release'
            )
        self._carrier.sync()
        self._parking.release(holding)

    def flush(self) -> None:
        """Delivers what is in flight, also when no rule is armed."""
        self._carrier.sync()

    def summary(self) -> SyscallSummary:
        counts = Counter(self._carrier.sync()) - self._calls_before
        breakdown = {name: counts[name] for name in sorted(counts) if name in self._filtered}
        faulted = sum(a.hits for a in self.engine.history if not isinstance(a.rule.action, Allow))
        return SyscallSummary(sum(breakdown.values()), faulted, breakdown)

    def asked(self, question: Question) -> None:
        try:
            self._decide(question)
        except PermissionError as error:
            wanted = [armed.rule.syscalls for armed in self.engine.rules]
            wanted += [(entry.syscall,) for tap in self._claimants for entry in tap.entries]
            if any(question.call.syscall in syscalls for syscalls in wanted):
                self._on_error(self._blind(question, error))
            self._carrier.proceed(question.id, self._show_to_taps(question))
        finally:
            if question.descriptor is not None:
                os.close(question.descriptor)

    def reported(self, report: Report) -> None:
        decision = self.engine.answered(report.tag, report.path)
        self._record(report.syscall, report.thread, decision, report.time_ns)

    def _decide(self, question: Question) -> None:
        call = question.call
        if question.unreadable:
            raise PermissionError(question.unreadable, os.strerror(question.unreadable))
        if question.descriptor is not None:
            transfer = Transfer(self._carrier.proc, question)
            call.peer, call.local = transfer.ends(question.descriptor)
            call.size = transfer.divisible_size(question.descriptor)
        decision = None if question.args[5] == OWN_CALL else self.engine.decide(call)
        # The caller goes on while its event is written, and readers of events sync first. Only a
        # connection and a power cut cause other events, which must come after.
        early = call.syscall == "connect" or bool(decision and decision.armed.rule.action == _CUT)
        if decision and early:
            self._record(call.syscall, call.thread, decision)
        match decision.armed.rule.action if decision and decision.fired else None:
            case Deny(errno):
                self._carrier.answer(question.id, ERRNOS[errno])
            case Delay(nanoseconds) if decision:
                self._park(question, decision.armed, nanoseconds)
            case Hold() if decision:
                self._park(question, decision.armed, _FOR_EVER)
            case PowerCut() if self.on_power_cut:
                self.on_power_cut()  # The caller dies waiting.
            # A buffer that cannot be read is left for the kernel to refuse.
            case Short(length) if (
                question.descriptor is not None and len(data := transfer.data(length)) == length
            ):
                job = (question.id, transfer, os.dup(question.descriptor), data)
                threading.Thread(target=self._write_part, args=job, daemon=True).start()
            case _:
                self._continuation(question)()
        if decision and not early:
            self._record(call.syscall, call.thread, decision)

    def _park(self, question: Question, armed: ArmedRule, nanoseconds: int) -> None:
        self._parking.park(armed, nanoseconds, self._continuation(question, parked=True))

    def _continuation(self, question: Question, parked: bool = False) -> Callable[[], None]:
        """What lets the call go ahead."""
        hide_vdso_from = self._show_to_taps(question)
        claimed = next(filter(None, (each.claim(question) for each in self._claimants)), None)
        proceed = claimed or partial(self._carrier.proceed, question.id, hide_vdso_from)
        for tap in self._taps:
            if isinstance(tap, FileGate):
                proceed = tap.guard(question, proceed)
        return partial(self._if_waiting, question.id, proceed) if parked and claimed else proceed

    def _if_waiting(self, question_id: int, act: Callable[[], None]) -> None:
        """A caller that was killed or interrupted meanwhile must have nothing done in its name."""
        if self._carrier.is_waiting(question_id):
            act()
        else:
            self._carrier.proceed(question_id)

    def _show_to_taps(self, question: Question) -> int:
        """The thread to hide the vDSO from, or 0."""
        hides = [tap.before(question) for tap in self._taps]
        return question.call.thread if any(hides) else 0

    def _write_part(self, question_id: int, call: Transfer, descriptor: int, data: bytes) -> None:
        try:
            error, written = 0, call.write(descriptor, data)
        except OSError as refusal:
            error, written = refusal.errno or ERRNOS["EIO"], 0
        os.close(descriptor)
        self._carrier.answer(question_id, error, written)

    def _record(self, syscall: str, thread: int, decision: Decision, time_ns: int = 0) -> None:
        armed, fired, path = decision
        rule = armed.rule
        fields = {
            "syscall": syscall,
            "pid": str(thread),
            "decision": armed.decision_text if fired else "allow",
        }
        if path:
            fields["path"] = path
        if rule.label:
            fields["label"] = rule.label
        if rule.keyword not in rule.syscalls:
            fields["op"] = rule.keyword
        service = self.engine.service
        self._events.emit(
            "syscall", service, fields, event_type="syscall." + syscall, time_ns=time_ns
        )

    def _send_table(self) -> dict[str, int]:
        # Taps' entries come first: they ask, and the engine still has its say.
        entries = [*(entry for tap in self._taps for entry in tap.entries), *self.engine.table()]
        # Whichever entry asks first, the question must serve them all.
        wanted = {entry.syscall for entry in entries if entry.needs_descriptor}
        entries = [replace(entry, needs_descriptor=entry.syscall in wanted) for entry in entries]
        return self._carrier.set_table(entries, globs.SPARED)

    def _check_can_fire(self, rule: SyscallRule) -> None:
        native = frozenset(rule.syscalls) & syscalls.numbers().keys()
        if not native:
            raise SpecError(f'this machine\'s architecture has no syscall "{rule.keyword}"')
        if "io_uring_setup" in native:
            raise SpecError("io_uring_setup takes no rules: Faultbox always answers it ENOSYS")
        needed = native | {DURABILITY} if rule.action == _CUT else native
        if missing := needed - self._filtered:
            raise FilterTooNarrow(self.engine.service, frozenset(missing))

    def _blind(self, question: Question, error: OSError) -> InjectionError:
        return InjectionError(
            f'cannot see which file a {question.call.syscall} call of "{self.engine.service}" '
            f"is about: {error.strerror}",
            "The calling thread does not share the first thread's descriptors: use Linux 6.9."
            if error.errno == ERRNOS["EOPNOTSUPP"]
            else "The process changed its user or made itself non-dumpable, or a container or "
            "Yama's ptrace_scope forbids looking. Run Faultbox as root with CAP_SYS_PTRACE (in "
            "Docker: --cap-add SYS_PTRACE).",
        )
