"""Field globs over events. A glob that could never match is an error, since it would pass."""

import fnmatch
import re
from collections.abc import Iterable, Mapping

from faultbox.faults.rules import resolve
from faultbox.model.determinism import Category, Contract
from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.events import Event
from faultbox.model.live import Live
from faultbox.model.services import TEST_DRIVER, Service

_OWN_FIELDS = ("service", "type", "event_type")
_SYSCALL_FIELDS = ("syscall", "decision", "op")
_LOG_TYPES = ("stdout", "stderr")
# What Faultbox itself records. A type or field that some event of the test has is valid too.
_FIELDS_BY_TYPE = {
    "syscall": "syscall pid path label decision op",
    "step_send": "target interface protocol method path key summary",
    "step_recv": "target interface protocol method path key summary status_code success error "
    "duration_ms body",
    "service_started": "data_dir spec_dir cwd temp_dir",
    "service_ready": "",
    "service_killed": "lose_unsynced files_changed",
    "service_restarted": "",
    "service_paused": "",
    "service_continued": "",
    "clock_advanced": "by",
    "service_exited": "exit_code signal",
    "fault_applied": "target rules",
    "fault_removed": "target rules",
    "fault_zero_traffic": "target syscall action rule label",
    "unmediated_io": "category syscall pid detail count site tolerated why",
    "proxy": "action rule label source interface protocol method path command key query",
    "mock": "interface protocol method path query body route matched status_code command key error",
    "schedule": "event",
    "stdout": "line data",
    "stderr": "line data",
}
_DECISION = re.compile(r"allow|hold|power_cut|\w+\(.+\)")


class EventFilter:
    def __init__(
        self, given: Mapping[str, object], services: Mapping[str, Service], live: Live
    ) -> None:
        self._live = live
        self._globs = {name: glob_text(name, value) for name, value in given.items()}
        # Only * and ? are special, so that "socket:[12]" means itself.
        self._patterns = {
            name: re.compile(fnmatch.translate(glob.replace("[", "[[]")))
            for name, glob in self._globs.items()
        }
        self._services = [each for each in services.values() if self._allows("service", each.name)]
        self._observers = [
            observer
            for service in self._services
            for observer in service.observe
            if self._allows("type", observer.stream)
        ]
        self._check_names(services)
        syscall = self._literal("syscall")
        self._family = resolve(syscall) if syscall else ()

    def __str__(self) -> str:
        return ", ".join(f'{name}="{glob}"' for name, glob in self._globs.items())

    def matches(self, event: Event) -> bool:
        for name, pattern in self._patterns.items():
            value = getattr(event, name) if name in _OWN_FIELDS else event.fields.get(name)
            if value is None:
                if self._globs[name]:
                    return False
            elif not (pattern.match(value) or self._matches_loosely(event, name, value)):
                return False
        return True

    def blind_spot(self, contract: Contract) -> tuple[str, str] | None:
        """Why no event could have matched, and the remedy; None if one could."""
        kind = self._literal("type")
        if kind in _LOG_TYPES:
            if self._observers:
                return None
            return f"{kind} was not being observed", f"Add observe=[observe.{kind}()]."
        if self._is_about_leaks():
            undetected = 'level "L0" detects no leaks', 'Declare determinism(level="L1").'
            return undetected if contract.level == "L0" else None
        about_syscalls = kind == "syscall" or (
            kind is None and any(name in self._globs for name in _SYSCALL_FIELDS)
        )
        if not about_syscalls or any(self._records_wanted_calls(s) for s in self._services):
            return None
        wanted = self._globs.get("syscall") or self._globs.get("op")
        return (
            f"{wanted} was not being recorded" if wanted else "no syscall was being recorded",
            "Record it with trace() or trace_start() before the steps.",
        )

    def _is_about_leaks(self) -> bool:
        kind = self._literal("type")
        return kind == "unmediated_io" or (
            kind is None and "category" in self._globs and not self._observers
        )

    def _records_wanted_calls(self, service: Service) -> bool:
        recorded = self._live.recorded_syscalls(service.name)
        if "op" in self._globs:
            ops = (name for name in service.ops if self._allows("op", name))
            recorded &= {call for name in ops for call in resolve(name, service.ops)}
        return any(call in self._family or self._allows("syscall", call) for call in recorded)

    def _matches_loosely(self, event: Event, name: str, value: str) -> bool:
        """The two ways in which a rule's keyword and path= reach further than a plain glob."""
        if name == "syscall":
            return value in self._family
        by_base_name = name == "path" and event.type == "syscall" and "/" not in self._globs[name]
        return by_base_name and self._allows(name, value.rpartition("/")[2])

    def _allows(self, name: str, value: str) -> bool:
        return name not in self._patterns or bool(self._patterns[name].match(value))

    def _literal(self, name: str) -> str | None:
        glob = self._globs.get(name)
        return None if not glob or "*" in glob or "?" in glob else glob

    def _check_names(self, services: Mapping[str, Service]) -> None:
        if service := self._literal("service"):
            _require(service, [*services, TEST_DRIVER], "a service")
        if (kind := self._literal("type")) and kind not in _FIELDS_BY_TYPE:
            seen = {event.type for event in self._live.events()}
            _require(kind, seen.union(_FIELDS_BY_TYPE), "a type of event")
        if kind == "unmediated_io" and (category := self._literal("category")):
            Category.named(category)
        if any(observer.decoder in ("json", "logfmt") for observer in self._observers):
            return  # Their records can have any field, with any value.
        logged = {name for each in self._observers for name in re.compile(each.pattern).groupindex}
        known = logged.union(_OWN_FIELDS, *(names.split() for names in _FIELDS_BY_TYPE.values()))
        if not known.issuperset(self._globs):
            known.update(name for event in self._live.events() for name in event.fields)
            for name in self._globs:
                _require(name, known, "a field of these events")
        if (op := self._literal("op")) and "op" not in logged:
            _require(op, [name for each in self._services for name in each.ops], "an operation")
        if (category := self._literal("category")) and "category" not in logged:
            Category.named(category)
        decision = self._literal("decision")
        if decision and "decision" not in logged and not _DECISION.fullmatch(decision):
            raise SpecError(
                f'no event has the decision "{decision}"',
                'Write it whole, as in "deny(EIO)", or as a glob, as in "deny*".',
            )


def _require(name: str, valid: Iterable[str], what: str) -> None:
    if name not in valid:
        raise SpecError(f'"{name}" is not {what}', did_you_mean(name, valid))


def glob_text(name: object, value: object) -> str:
    if not isinstance(name, str):
        raise SpecError(f"the name of an event's field must be a string, not {name!r}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int):
        return str(value)
    hint = "Give the service's .name." if name == "service" else ""
    raise SpecError(f"{name}= must be a string to match events with, not {value!r}", hint)
