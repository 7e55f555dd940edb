"""Where a fault could land in a test, as one watched run shows it."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from faultbox.faults import globs
from faultbox.model.families import members
from faultbox.model.places import TEMPORARY_NAME, Places, is_inside
from faultbox.model.protocol_rules import Error
from faultbox.model.results import Choices, TestResult
from faultbox.model.services import DATA_DIR_PLACEHOLDER, Interface
from faultbox.model.sources import Attached, Container, Program
from faultbox.model.suite import Suite
from faultbox.protocols import codec
from faultbox.run.search.injection import (
    LABEL,
    POWER_CUT,
    SHORT,
    CallInjection,
    Injection,
    RequestInjection,
    StepInjection,
)
from faultbox.run.step_cuts import AFTER_STEP
from faultbox.trace.log import read_events

_FILE_ERRORS = {
    "write": ("ENOSPC", "EIO", SHORT),
    "fsync": ("EIO",),
    "rename": ("EIO", "ENOSPC"),
    "unlink": ("EIO",),
    "ftruncate": ("EIO",),
    "fallocate": ("ENOSPC",),
    "open": ("EMFILE",),
    "read": ("EIO",),
}
# The calls that change what a power cut leaves, or what it takes.
_DURABILITY_POINTS = ("write", "fsync", "rename", "unlink", "ftruncate", "fallocate")
_CONNECT_ERRORS = ("ECONNREFUSED", "ETIMEDOUT")
# Programs also open and read their code and settings, which are not their data.
_READING = ("open", "read")
_KEYWORD_OF = {syscall: keyword for keyword in _FILE_ERRORS for syscall in members(keyword)}
# A part of a URL's path that looks like an id, which may be another in the next run.
_ID = re.compile(r"(?<=/)(?:\d+|(?=[^/]*\d)[^/]{8,})(?=/|$)|\.\.\.$")


class Site(msgspec.Struct, frozen=True):
    """One kind of call or request, on one file or peer. Each occurrence is a point."""

    template: Injection
    occurrences: int
    errors: tuple[str, ...]

    @property
    def size(self) -> int:
        return self.occurrences * len(self.errors)

    def faults(self) -> Iterator[Injection]:
        """Every occurrence gets one error before any gets a second, and the errors take turns."""
        for turn in range(len(self.errors)):
            for position, nth in enumerate(_spread(self.occurrences)):
                action = self.errors[(turn + position) % len(self.errors)]
                yield replace(self.template, action=action, nth=nth)


def watching(suite: Suite, crash: bool = False) -> Choices:
    """A record whose rules change nothing, and leave all that `sites_of` needs."""
    watchers: list[Injection] = []
    if crash:
        for name in _cuttable(suite):
            watchers += [CallInjection(name, each) for each in (*_DURABILITY_POINTS, "msync")]
            watchers.append(StepInjection(name))
    else:
        watchers += [CallInjection(name, each) for name in _callers(suite) for each in _FILE_ERRORS]
        watchers += _connections(suite)
        watchers += [RequestInjection(caller, _pair(to)) for caller, to in _routes(suite)]
    return {point: [] for each in watchers for point in each.choices}


def sites_of(suite: Suite, watched: TestResult, crash: bool = False) -> list[Site]:
    places: dict[str, Places] = {}
    calls: Counter[tuple[str, str, str]] = Counter()
    requests: Counter[RequestInjection] = Counter()
    # These name an address, not a file.
    msyncs: Counter[Injection] = Counter()
    protocols = {(caller, _pair(to)): to.protocol for caller, to in _routes(suite)}
    for event in read_events(watched.events_path):
        fields = event.fields
        if event.type == "service_started":
            places[event.service] = Places.from_fields(fields)
        elif event.type == "syscall" and fields["decision"] == "allow":
            if (keyword := _KEYWORD_OF.get(fields["syscall"])) and "path" in fields:
                calls[event.service, keyword, fields["path"]] += 1
            elif fields["syscall"] == "msync" and event.service in _cuttable(suite):
                msyncs[CallInjection(event.service, "msync")] += 1
        elif event.type == "proxy" and fields["action"] == "forward":
            route = (fields["source"], (event.service, fields["interface"]))
            if route in protocols and "login" not in fields:
                requests[RequestInjection(*route, matchers=_matchers(fields))] += 1
    if crash:
        return [
            *_power_sites(suite, _file_sites(calls, places)),
            *(Site(call, count, (POWER_CUT,)) for call, count in msyncs.items()),
            *_step_sites(watched),
        ]
    sites = [*_file_sites(calls, places), *_connection_sites(suite, watched)]
    for request, count in requests.items():
        speaks = request.matchers and Error in codec(protocols[request.caller, request.to]).actions
        sites.append(Site(request, count, ("drop_reply", "drop", *(["error"] if speaks else []))))
    return sites


def in_turn(queues: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """One from each, round after round, so that a busy site cannot use up a budget."""
    waiting = deque(queues)
    while waiting:
        queue = waiting.popleft()
        if (item := next(queue, None)) is not None:
            waiting.append(queue)
            yield item


def _spread(count: int) -> Iterator[int]:
    """1 to `count`: the first, the last, then the middle of each gap."""
    yield from dict.fromkeys((1, count))
    gaps = deque([(1, count)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _callers(suite: Suite) -> list[str]:
    return [
        name
        for name, service in suite.services.items()
        if service.seccomp and isinstance(service.source, Program | Container | Attached)
    ]


def _cuttable(suite: Suite) -> list[str]:
    return [it for it in _callers(suite) if not isinstance(suite.services[it].source, Attached)]


def _routes(suite: Suite) -> list[tuple[str, Interface]]:
    interfaces = [each for service in suite.services.values() for each in service.interfaces]
    return [(name, to) for name in _callers(suite) for to in interfaces if to.service != name]


def _pair(interface: Interface) -> tuple[str, str]:
    return interface.service, interface.name


def _connections(suite: Suite) -> list[CallInjection]:
    return [
        CallInjection(caller, "connect", _CONNECT_ERRORS[0], to=_pair(to))
        for caller, to in _routes(suite)
        if to.protocol != "udp"
    ]


def _connection_sites(suite: Suite, watched: TestResult) -> Iterator[Site]:
    """Events do not name a call's peer, so these are counted by their rules."""
    counts = {(it.service, it.rule): it.matched for it in watched.faults if it.label == LABEL}
    for each in _connections(suite):
        if count := counts[each.service, str(each.rule(suite))]:
            yield Site(each, count, _CONNECT_ERRORS)


def _file_sites(calls: Counter[tuple[str, str, str]], places: Mapping[str, Places]) -> list[Site]:
    changed = {(service, path) for service, keyword, path in calls if keyword not in _READING}
    counts: Counter[CallInjection] = Counter()
    for (service, keyword, path), count in calls.items():
        folders = places.get(service) or Places.from_fields({})
        is_data = is_inside(path, folders.data) or (service, path) in changed
        is_system = globs.is_spared(path.encode()) or "/__pycache__/" in path
        # Sockets have no such path, and neither have the pipes of stdout and stderr.
        if path.startswith("/") and is_data and not is_system:
            counts[CallInjection(service, keyword, path=_glob(path, folders))] += count
    return [Site(each, count, _FILE_ERRORS[each.syscall]) for each, count in counts.items()]


def _power_sites(suite: Suite, on_files: list[Site]) -> list[Site]:
    return [
        Site(call, site.occurrences, (POWER_CUT,))
        for site in on_files
        if isinstance(call := site.template, CallInjection)
        and call.syscall in _DURABILITY_POINTS
        and (call.path or "").startswith(DATA_DIR_PLACEHOLDER)
        and call.service in _cuttable(suite)
    ]


def _step_sites(watched: TestResult) -> Iterator[Site]:
    for each in watched.faults:
        if each.label == LABEL and each.syscall == AFTER_STEP and each.matched:
            yield Site(StepInjection(each.service), each.matched, (POWER_CUT,))


def _glob(path: str, places: Places) -> str:
    """Matches the same file in another run, whose folders and temporary names are others."""
    roots = [(places.data, DATA_DIR_PLACEHOLDER), (places.cwd, "."), (places.spec, "**")]
    folder, start = next(
        (root for root in roots if root[0] != "/" and is_inside(path, root[0])), ("", "")
    )
    return start + "/".join(map(_name_glob, path[len(folder) :].split("/")))


def _name_glob(name: str) -> str:
    if (mark := TEMPORARY_NAME.search(name)) and mark[0] != name:
        return f"*{mark[0]}*"
    return globs.escape(name)


def _matchers(fields: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """The kind of request, without the keys and values that may differ from run to run."""
    if "method" in fields:
        return ("method", fields["method"]), ("path", _ID.sub("*", fields["path"]) or "*")
    if verb := re.match(r"\w+", fields.get("query", "")):
        return (("query", verb[0] + "*"),)
    return tuple(("command", word) for word in fields.get("command", "").split()[:1])
