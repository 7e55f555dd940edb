"""service and interface."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from faultbox.model.addresses import transport_of
from faultbox.model.errors import SpecError
from faultbox.model.mocks import Mock
from faultbox.model.services import PROXY_HOST, TEST_DRIVER, Interface, Service
from faultbox.model.sources import Container, Program
from faultbox.protocols import protocol
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.topics.service_keywords import KEYWORDS
from faultbox.spec.topics.service_sources import SOURCE_KEYWORDS, checked_port, read_source
from faultbox.spec.topics.steps import step_methods
from faultbox.spec.values import Ref, Struct

# Names become file names and parts of environment variables' names.
_NAME = re.compile(r"[^\W_][\w.-]{0,59}")
# Just above the ports that the kernel hands out by default.
_FIRST_PROXY_PORT = 61000


def _interface(call: Call) -> Ref:
    given = call.bind("name", "protocol", "port")
    name, port = checked_name(given), checked_port(given.required("port", int))
    if name == "name":
        raise SpecError('an interface cannot be called "name"', "It would hide the service's name.")
    spoken = given.required("protocol", str)
    protocol(spoken)
    return call.context.refs.add(Interface("", name, spoken, port), f'interface("{name}")')


def _service(call: Call) -> Struct:
    call.require_top_level()
    leading = 1 if len(call.args) > 1 and holds(call.args[1], Interface) else 2
    keywords = (*KEYWORDS, *SOURCE_KEYWORDS)
    given = replace(call, args=call.args[:leading]).bind("name", "binary", keywords=keywords)
    name = checked_name(given)
    declared = tuple(owned(name, item) for item in call.args[leading:])
    source, interfaces = read_source(call, given, declared)
    interfaces = _with_proxy_ports(interfaces, call.context.services.values())
    cwd = str(call.context.sources.root.path.parent) if isinstance(source, Program) else ""
    service = Service(name, source, call.folder, call.location, interfaces, cwd=cwd)
    for keyword, read in KEYWORDS.items():
        if given.has(keyword):
            service = replace(service, **{keyword: read(call, given, keyword)})
    if service.syscalls and not service.seccomp:
        raise SpecError("syscalls= has no effect with seccomp=False", "Remove one of them.")
    if service.reset and not service.reuse:
        raise SpecError(
            "reset= needs reuse=True", "A service that starts afresh for each test takes seed=."
        )
    service = _relocated(service, call.context.sources.inputs.relocate)
    return declare(call, service)


def declare(call: Call, service: Service) -> Struct:
    _check_unique(service, call.context.services.values())
    _check_ports(service, call.context.services.values())
    call.context.services[service.name] = service
    return _service_struct(call, service)


def checked_name(given: CallArguments) -> str:
    name = given.required("name", str)
    if not _NAME.fullmatch(name):
        raise SpecError(
            f"{given.call}(): {name!r} cannot be a name",
            'Use up to 60 letters, digits, "_", "-" and ".", starting with a letter or digit.',
        )
    return name


def _with_proxy_ports(own: Iterable[Interface], others: Iterable[Service]) -> tuple[Interface, ...]:
    """Datagrams meet the rules wherever they are sent, so they need no such port."""
    first = _FIRST_PROXY_PORT + sum(len(other.interfaces) for other in others)
    return tuple(
        replace(interface, proxy_port=port) if transport_of(interface) == "tcp" else interface
        for port, interface in enumerate(own, first)
    )


def _relocated(service: Service, relocate: Callable[[Path], Path]) -> Service:
    """In a replay, absolute paths into the original folder lead to the bundle's copies."""

    def moved(text: str) -> str:
        flag, path = text[: text.find("=/") + 1], text[text.find("=/") + 1 :]
        if not path.startswith("/") or (now := relocate(Path(path))) == Path(path):
            return text
        return f"{flag}{now}"

    # The paths of other sources are not this machine's.
    if not isinstance(service.source, Program):
        return service
    source = Program(moved(service.source.binary))
    return replace(
        service, source=source, args=tuple(map(moved, service.args)), cwd=moved(service.cwd)
    )


def owned(service: str, value: object) -> Interface:
    interface = unwrap(value, Interface, "service(): after the program comes interface(...)")
    if interface.service:
        raise SpecError(f"the interface {interface} belongs to another service")
    return replace(interface, service=service)


def _check_unique(service: Service, others: Iterable[Service]) -> None:
    if service.name == TEST_DRIVER:
        raise SpecError(
            f'a service cannot be called "{TEST_DRIVER}"', "Traces use that name for the steps."
        )
    earlier: list[Interface] = []
    for other in others:
        if other.name == service.name:
            raise SpecError(
                f'the service "{service.name}" is already declared at {other.location}',
                "Rename one of them.",
            )
        earlier += other.interfaces
    for interface in service.interfaces:
        for taken in earlier:
            if taken.variable == interface.variable:
                raise SpecError(
                    f"the interfaces {taken} and {interface} have the same name, "
                    f"{interface.variable}, in the environment",
                    "Rename one of them.",
                )
        earlier.append(interface)


def _check_ports(service: Service, others: Iterable[Service]) -> None:
    own = [(each.port, str(each)) for each in service.interfaces]
    on_host = [use for each in (*others, service) for use in _host_ports(each)]
    on_host_fix = "Give each its own port; a container takes ports={inside: host}."
    for uses, fix in ((own, "Give each its own port."), (on_host, on_host_fix)):
        users: dict[int, str] = {}
        for port, user in uses:
            if port in users:
                raise SpecError(f"{users[port]} and {user} both have port {port}", fix)
            users[port] = user


def _host_ports(service: Service) -> list[tuple[int, str]]:
    source = service.source
    if not isinstance(source, Program | Container | Mock):
        return []
    published = source.ports if isinstance(source, Container) else {}
    by_inside = {
        inside: (host, f'ports[{inside}] of "{service.name}"') for inside, host in published.items()
    }
    by_inside |= {each.port: (each.outer_port, str(each)) for each in service.interfaces}
    return list(by_inside.values())


def _service_struct(call: Call, service: Service) -> Struct:
    ref = call.context.refs.add(service, f'the service "{service.name}"')
    interfaces = {each.name: _interface_struct(call, service, each) for each in service.interfaces}
    return Struct({"name": service.name}, step_methods(ref, service.interfaces) | interfaces, ref)


def _interface_struct(call: Call, service: Service, interface: Interface) -> Struct:
    ref = call.context.refs.add(interface, f"the interface {interface}")
    contained = isinstance(service.source, Container)
    fields = {
        "addr": interface.address,
        "host": interface.host,
        "port": interface.outer_port,
        "internal_addr": f"{service.name}:{interface.port}" if contained else interface.address,
    }
    proxied = Interface("", "", "", interface.proxy_port, PROXY_HOST)
    via = proxied if interface.proxy_port else interface
    fields |= {"proxy_addr": via.address, "proxy_host": via.host, "proxy_port": str(via.outer_port)}
    return Struct(fields, step_methods(ref, [interface]), ref)


BUILTINS: dict[str, Builtin] = {"service": _service, "interface": _interface}
