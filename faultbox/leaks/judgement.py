"""What a test's leaks mean under its contract."""

import json
from collections.abc import Iterator, Sequence

from faultbox.leaks.ledger import Leak, Ledger
from faultbox.model.determinism import Category, Contract
from faultbox.model.errors import Code
from faultbox.model.results import Diagnostic, Outcome, Verdict

_LEAKS_LISTED = 8
_CONTROLS = {
    Category.CLOCK: 'clock = clock(start = "2030-01-01T00:00:00Z")',
    Category.RAND: 'rand = "seeded"',
}
_VERBS = {
    Category.CLOCK: "read",
    Category.RAND: "drew entropy from",
    Category.DNS: "looked up",
    Category.NETWORK: "reached",
    Category.FILES: "changed",
}


class Judgement:
    def __init__(self, contract: Contract, ledgers: Sequence[Ledger], attached: frozenset[str]):
        """Leaks of `attached` services fail only a declared contract."""
        self._contract = contract
        self._attached = attached
        found = (leak for ledger in ledgers for leak in ledger.leaks if not leak.tolerated)
        self._leaks = sorted(found, key=lambda leak: leak.seq)
        self._gaps = [(ledger.service, gap) for ledger in ledgers for gap in ledger.gaps]
        self._violations = [
            leak
            for leak in self._leaks
            if contract.strict
            and (
                contract.declared
                or (leak.finding.enforced_by_default and leak.service not in attached)
            )
        ]

    def applied_to(self, verdict: Verdict) -> Verdict:
        """A test that failed for another reason keeps that reason."""
        contract = self._contract
        if verdict.outcome.is_failure:
            return verdict
        if self._violations:
            reason = _describe(self._violations[0])
            return Verdict(
                Outcome.STRICT_DETERMINISM_VIOLATION, reason, "assertion", contract.location
            )
        if (
            self._gaps
            and contract.strict
            and contract.declared
            and verdict.outcome is Outcome.PASSED
        ):
            service, gap = self._gaps[0]
            reason = f'determinism cannot be confirmed for "{service}": {gap}'
            return Verdict(Outcome.INCONCLUSIVE, reason, "error", contract.location)
        return verdict

    def diagnostics(self, verdict: Verdict) -> Iterator[Diagnostic]:
        if verdict.outcome is Outcome.STRICT_DETERMINISM_VIOLATION:
            others = [leak for leak in self._leaks if leak is not self._violations[0]]
            advice = "\n".join([*_listed(others, "also"), *self._controls(), self._advice()])
            yield Diagnostic("error", Code.DETERMINISM_LEAK, verdict.reason, advice)
        elif self._leaks:
            yield Diagnostic("warning", Code.DETERMINISM_LEAK, self._summary(), self._hint())
        for service, gap in self._gaps:
            message = f'leaks of "{service}" may have been missed: {gap}'
            fix = "`faultbox doctor` shows how this machine watches for leaks."
            yield Diagnostic("warning", Code.DETECTION_INCOMPLETE, message, fix, service)

    def _summary(self) -> str:
        by_service: dict[str, dict[Category, None]] = {}
        for leak in self._leaks:
            by_service.setdefault(leak.service, {})[leak.category] = None
        return "; ".join(f"{name} leaks {', '.join(kinds)}" for name, kinds in by_service.items())

    def _hint(self) -> str:
        if self._contract.declared:
            return "\n".join(_listed(self._leaks, "-"))
        return f"determinism() would enforce this. To accept it: {self._tolerating_line()}"

    def _controls(self) -> Iterator[str]:
        wanted = {(leak.service, _CONTROLS.get(leak.category)): None for leak in self._leaks}
        for service, keyword in wanted:
            if keyword and service not in self._attached:
                yield f'To take control instead, give "{service}" {keyword}.'

    def _advice(self) -> str:
        place = "in place of the current call" if self._contract.location else "to the spec"
        verb = "put this" if self._contract.location else "add this"
        return f"To tolerate these, {verb} {place}:\n  {self._tolerating_line()}"

    def _tolerating_line(self) -> str:
        wanted = {*self._contract.allow, *(leak.category for leak in self._leaks)}
        names = json.dumps([category for category in Category if category in wanted])
        return f'determinism(level = "L1", allow = {names})'


def _describe(leak: Leak) -> str:
    site = f" in {leak.site}" if leak.site else ""
    return f'{leak.category}: "{leak.service}" {_VERBS[leak.category]} {leak.finding.detail}{site}'


def _listed(leaks: Sequence[Leak], lead: str) -> Iterator[str]:
    for leak in leaks[:_LEAKS_LISTED]:
        yield f"{lead} {_describe(leak)}" + (f" ({leak.count} times)" if leak.count > 1 else "")
    if len(leaks) > _LEAKS_LISTED:
        yield f"and {len(leaks) - _LEAKS_LISTED} more, which are in the trace"
