"""Where a service comes from, and which keywords each kind of source can honour."""

import re
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec.structs import replace

from faultbox.model.errors import SpecError
from faultbox.model.services import DATA_DIR_PLACEHOLDER, Interface
from faultbox.model.sources import Attached, Container, Program, Remote, Source
from faultbox.spec.calls import Builtin, Call, CallArguments, unwrap
from faultbox.spec.inputs import normalised
from faultbox.spec.topics.service_keywords import checked_text, inside_path
from faultbox.spec.values import Ref

Interfaces = tuple[Interface, ...]
Sourced = tuple[Source, Interfaces]

_VOLUME_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+")
_IMAGE = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.:/@-]*")
_HOST = re.compile(r"[\w.-]+|[0-9a-f:.]+")
_CREDENTIALS = (
    *("REDIS_USER", "REDIS_PASSWORD"),
    *("POSTGRES_USER", "POSTGRES_PASSWORD", "POSTGRES_DB"),
)
_NEEDS_A_START = (
    *("args", "cwd", "user", "observe", "files", "reuse", "reset", "seccomp", "ports"),
    *("clock", "rand"),
)
_NEEDS_A_PROCESS = ("ops", "syscalls", "volumes", "nondeterministic_ok")


def read_source(call: Call, given: CallArguments, interfaces: Interfaces) -> Sourced:
    """Also gives the interfaces, with the host and ports that the source implies."""
    named = [keyword for keyword in _READERS if given.has(keyword)]
    if len(named) > 1:
        raise SpecError(
            f"service() has more than one source: {' and '.join(f'{k}=' for k in named)}",
            "Keep one of them.",
        )
    if not named or given.raw(named[0]) == "":
        raise SpecError(
            "service() needs a program to start, or another source",
            "Give its path after the name, or one of image=, build=, remote= and attach=.",
        )
    return _READERS[named[0]](call, given, interfaces)


def checked_port(port: object) -> int:
    if isinstance(port, bool) or not isinstance(port, int) or not 1 <= port <= 65535:
        raise SpecError(f"{port!r} is not a port", "Give a number from 1 to 65535.")
    return port


def _program(call: Call, given: CallArguments, interfaces: Interfaces) -> Sourced:
    _refuse(given, ("ports",), "a program", "it listens on its interfaces' own ports")
    binary = checked_text(given.required("binary", str), "binary")
    return Program(str(normalised(call.folder / binary)) if "/" in binary else binary), interfaces


def _container(call: Call, given: CallArguments, interfaces: Interfaces) -> Sourced:
    image = given.get("image", str, "")
    if image and not _IMAGE.fullmatch(image):
        raise SpecError(f"service(): {image!r} is not an image", 'Write it like "redis:7".')
    if build := checked_text(given.get("build", str, ""), "build="):
        build = str(call.context.sources.inputs.find(call.folder, build))
    ports = {checked_port(a): checked_port(b) for a, b in given.get("ports", dict, {}).items()}
    mounts = dict(_mount(call, *pair) for pair in given.get("volumes", dict, {}).items())
    if len(mounts) < len(given.get("volumes", dict, {})):
        raise SpecError("service(): volumes= names one folder twice", "Keep one of them.")
    moved = {inside: host for inside, host in ports.items() if host != inside}
    published = tuple(replace(each, published=moved.get(each.port)) for each in interfaces)
    return Container(image, build, mounts, ports), published


def _mount(call: Call, outside: object, inside: object) -> tuple[str, str]:
    host = checked_text(outside, "each key of volumes=")
    path = checked_text(inside, f'volumes["{host}"]')
    if DATA_DIR_PLACEHOLDER in host + path:
        raise SpecError(
            f"service(): a container's volumes= cannot name {DATA_DIR_PLACEHOLDER}",
            "The container has that folder already: use it in args=, env= or cwd=.",
        )
    if ":" in inside_path(path, f'volumes["{host}"]').removesuffix(":ro"):
        raise SpecError(f'service(): "{path}" in volumes= may end in ":ro" and no other option')
    if host.startswith("~"):
        raise SpecError(f'service(): "~" is not expanded in "{host}"', 'Use getenv("HOME").')
    if "/" in host or host.startswith("."):
        return str(call.context.sources.inputs.find_live(call.folder, host)), path
    if not _VOLUME_NAME.fullmatch(host):
        raise SpecError(
            f"service(): {host!r} in volumes= is not the name of a Docker volume",
            'Start a relative path with "./".',
        )
    return host, path


def _remote(call: Call, given: CallArguments, interfaces: Interfaces) -> Sourced:
    _refuse(given, _NEEDS_A_START + _NEEDS_A_PROCESS, "a remote service", "it runs elsewhere")
    _check_credentials(given, "a remote service")
    host, port = _host_and_port(given.required("remote", str))
    if not given.has("healthcheck"):
        raise SpecError(
            "a remote service needs healthcheck=", "Give it ready(), tcp(...) or http(...)."
        )
    if not interfaces:
        raise SpecError("a remote service needs an interface", "Nothing else can reach it.")
    if port and len(interfaces) > 1:
        raise SpecError(
            f"remote= gives one port, {port}, to {len(interfaces)} interfaces",
            "Give only the host; each interface has its own port.",
        )
    return Remote(host), tuple(replace(i, host=host, port=port or i.port) for i in interfaces)


def _host_and_port(written: str) -> tuple[str, int | None]:
    bare_ipv6 = written.count(":") > 1 and "[" not in written
    address = f"[{written}]" if bare_ipv6 else written
    try:
        parts = urlsplit(f"//{address}")
        whole = parts.netloc == address and "@" not in address and not address.endswith(":")
        if whole and parts.port != 0 and (host := parts.hostname) and _HOST.fullmatch(host):
            return host, parts.port
    except ValueError:
        pass
    raise SpecError(
        f"service(): remote={written!r} is not an address", 'Write "host" or "host:port".'
    )


def _attached(call: Call, given: CallArguments, interfaces: Interfaces) -> Sourced:
    _refuse(given, _NEEDS_A_START, "an attached service", "Faultbox does not start it")
    _check_credentials(given, "an attached service")
    if given.raw("attach") is not True:
        demand = "service(): attach= must be True or process(...)"
        return unwrap(given.raw("attach"), Attached, demand), interfaces
    if not interfaces:
        raise SpecError(
            "attach=True finds the process by its first interface's port, and there is none",
            "Add an interface, or write attach=process(name=...).",
        )
    return Attached(port=interfaces[0].port), interfaces


def _process(call: Call) -> Ref:
    given = call.bind(keywords=("pid", "name", "port", "container"))
    pid, port = given.optional("pid", int), given.optional("port", int)
    name, container = given.optional("name", str), given.optional("container", str)
    if pid is not None and not 0 < pid < 1 << 31:
        raise SpecError(f"process(): {pid} is not a process id")
    if any(text == "" or "\0" in (text or "") for text in (name, container)):
        raise SpecError("process(): name= and container= cannot be empty or hold a NUL character")
    wanted = Attached(pid, name, None if port is None else checked_port(port), container)
    if wanted == Attached():
        raise SpecError("process() does not say which", "Give pid=, name=, port= or container=.")
    return call.context.refs.add(wanted, str(wanted))


def _refuse(given: CallArguments, keywords: tuple[str, ...], what: str, why: str) -> None:
    for keyword in filter(given.has, keywords):
        raise SpecError(f"{what} cannot take {keyword}=: {why}", f"Remove {keyword}=.")


def _check_credentials(given: CallArguments, what: str) -> None:
    for name in given.get("env", dict, {}):
        if name not in _CREDENTIALS:
            raise SpecError(
                f"{what} cannot be given the variable {name!r}: Faultbox does not start it",
                f"Its env= holds only credentials for steps: {', '.join(_CREDENTIALS)}.",
            )


_READERS: dict[str, Callable[[Call, CallArguments, Interfaces], Sourced]] = {
    "binary": _program,
    "image": _container,
    "build": _container,
    "remote": _remote,
    "attach": _attached,
}
SOURCE_KEYWORDS = ("image", "build", "remote", "attach", "ports")
BUILTINS: dict[str, Builtin] = {"process": _process}
