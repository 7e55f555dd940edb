"""A Compose file's services as drafts."""

import graphlib
import itertools
from pathlib import Path

from faultbox.model.errors import UsageError, did_you_mean
from faultbox.starter.compose_file import ComposeFile
from faultbox.starter.compose_ports import ports_of
from faultbox.starter.compose_service import Conversion
from faultbox.starter.draft import Draft, service_name

_RUNS_ONCE = "service_completed_successfully"
_SPARE_PORTS = 20000


def compose_drafts(
    file: ComposeFile, folder: Path, notes: list[str], containers: bool
) -> dict[str, Draft]:
    """By their names in the file, in dependency order. Without `containers`, Compose runs them."""
    drafts: dict[str, Draft] = {}
    secrets: dict[str, str] = {}
    for name in _in_order(file, notes):
        service = file.services[name]
        conversion = Conversion(file, service, folder, notes)
        ports = ports_of(service, conversion.dockerfile, notes)
        keywords = conversion.keywords() if containers else {}
        keywords["env"] = conversion.environment(secrets)
        needs = [drafts[each].name for each in service.names("depends_on") if each in drafts]
        draft = drafts[name] = Draft(service_name(name), keywords, ports, needs)
        if draft.name != name:
            notes.append(f"{name} is called {draft.name} here")
        if not ports:
            notes.append(f"{name}: no port is known, so it has no test; list one under expose")
        if containers:
            lost = service.unasked() + ["healthcheck"] * ("healthcheck" in service.content)
            if lost:
                notes.append(f"{name}: not carried over: {', '.join(lost)}")
    if not any(draft.ports for draft in drafts.values()):
        raise UsageError(
            f"no service of {file.path} has a port to test", "List one under ports or expose."
        )
    if containers:
        _publish(list(drafts.values()))
    return drafts


def _in_order(file: ComposeFile, notes: list[str]) -> list[str]:
    graph: dict[str, list[str]] = {}
    once: set[str] = set()
    for name, service in file.services.items():
        graph[name] = []
        for other, options in service.names("depends_on").items():
            if other in file.services:
                graph[name].append(other)
            elif options.text("required") != "false":
                raise UsageError(
                    f'{name} depends on "{other}", which is not a service',
                    did_you_mean(other, file.services),
                )
            if options.text("condition") == _RUNS_ONCE:
                once.add(other)
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise UsageError(f"depends_on has a cycle: {cycle}", "Remove one of them.") from None
    kept = []
    for name in order:
        if file.services[name].words("profiles"):
            notes.append(f"{name} is left out: it has a profile")
        elif name in once:
            notes.append(f"{name} is left out: it runs once; seed= can do such work")
        else:
            kept.append(name)
    return kept


def _publish(drafts: list[Draft]) -> None:
    """Every interface needs a port on the host, also one that Compose keeps to its network."""
    wanted = {port.published for draft in drafts for port in draft.ports}
    taken: set[int] = set()
    for draft in drafts:
        hosts: dict[int, int] = {}
        for port in draft.ports:
            host = port.published
            if host is None or host in taken:
                spare = itertools.count(_SPARE_PORTS + port.number % 10000)
                host = next(each for each in spare if each not in taken and each not in wanted)
            taken.add(hosts.setdefault(port.number, host))
        draft.keywords["ports"] = {inside: host for inside, host in hosts.items() if inside != host}
