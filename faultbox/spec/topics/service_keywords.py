"""The keywords of `service()`. Each has a reader that gives the `Service` field of its name."""

from collections.abc import Callable
from typing import Any

from faultbox.faults.rules import resolve, syscall_rule, unbound_rule
from faultbox.model.callback import Callback
from faultbox.model.errors import SpecError
from faultbox.model.rules import Record
from faultbox.model.services import (
    DATA_DIR_PLACEHOLDER,
    ClockSetting,
    Healthcheck,
    Observer,
    Operation,
    Service,
)
from faultbox.spec.calls import Call, CallArguments, unwrap
from faultbox.spec.inputs import normalised
from faultbox.spec.topics.determinism import categories


def checked_text(value: object, what: str) -> str:
    """Text for the kernel. A whole number, such as a port, stands for its digits."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise SpecError(f"service(): {what} must be a string, not {value!r}")
    if "\0" in str(value):
        raise SpecError(f"service(): {what} cannot hold a NUL character")
    return str(value)


def _text(call: Call, given: CallArguments, keyword: str) -> str:
    if text := checked_text(given.raw(keyword), f"{keyword}="):
        return text
    raise SpecError(f"service(): {keyword}= is empty")


def _texts(call: Call, given: CallArguments, keyword: str) -> tuple[str, ...]:
    what = f"each item of {keyword}="
    return tuple(checked_text(item, what) for item in given.get(keyword, list, []))


def _env(call: Call, given: CallArguments, keyword: str) -> dict[str, str]:
    env = {}
    for name, value in given.required(keyword, dict).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise SpecError(f"service(): {name!r} is not the name of an environment variable")
        env[name] = checked_text(value, f'env["{name}"]')
    return env


def _folder(call: Call, written: str) -> str:
    if written.startswith(DATA_DIR_PLACEHOLDER):
        return written
    return str(normalised(call.folder / written))


def inside_path(written: str, what: str) -> str:
    """A path as a container or an attached process sees it."""
    if not written.startswith("/"):
        raise SpecError(
            f'service(): "{written}" in {what} is not an absolute path',
            "Write the whole path, as the service sees it.",
        )
    return written


def _cwd(call: Call, given: CallArguments, keyword: str) -> str:
    written = _text(call, given, keyword)
    if given.has("binary") or written.startswith(DATA_DIR_PLACEHOLDER):
        return _folder(call, written)
    return inside_path(written, "cwd=")


def _volumes(call: Call, given: CallArguments, keyword: str) -> tuple[str, ...]:
    if given.has("binary"):
        return tuple(_folder(call, written) for written in _texts(call, given, keyword))
    if given.has("attach"):
        return tuple(inside_path(written, "volumes=") for written in _texts(call, given, keyword))
    # A container's are part of its source.
    return ()


def _files(call: Call, given: CallArguments, keyword: str) -> tuple[str, ...]:
    globs = _texts(call, given, keyword)
    for glob in globs:
        if not glob or glob.startswith("/"):
            raise SpecError(
                f'service(): "{glob}" in files= is not a relative glob',
                "Write it relative to this file's folder.",
            )
    return globs


def _depends_on(call: Call, given: CallArguments, keyword: str) -> tuple[str, ...]:
    services = given.each_made(keyword, Service, "what service() returned")
    return tuple(dict.fromkeys(service.name for service in services))


def _healthcheck(call: Call, given: CallArguments, keyword: str) -> Healthcheck | None:
    return given.made(keyword, Healthcheck, "tcp(...), http(...) or ready()")


def _observe(call: Call, given: CallArguments, keyword: str) -> tuple[Observer, ...]:
    return given.each_made(keyword, Observer, "observe.stdout() or observe.stderr()")


def _ops(call: Call, given: CallArguments, keyword: str) -> dict[str, Operation]:
    ops = {}
    for name, value in given.required(keyword, dict).items():
        if not isinstance(name, str) or name in ("", "run"):
            raise SpecError(f"service(): {name!r} cannot be the name of an operation")
        ops[name] = unwrap(value, Operation, f'service(): ops["{name}"] must be op(...)')
        syscall_rule(name, unbound_rule(Record()), ops)
    return ops


def _syscalls(call: Call, given: CallArguments, keyword: str) -> tuple[str, ...]:
    names = given.items(keyword, str)
    for name in names:
        resolve(name)
    return names


def _clock(call: Call, given: CallArguments, keyword: str) -> ClockSetting | None:
    _require_seccomp(given, keyword)
    return given.made(keyword, ClockSetting, "clock(...)")


def _rand(call: Call, given: CallArguments, keyword: str) -> str:
    _require_seccomp(given, keyword)
    if given.raw(keyword) != "seeded":
        raise SpecError(f'service(): rand= can only be "seeded", not {given.raw(keyword)!r}')
    return "seeded"


def _require_seccomp(given: CallArguments, keyword: str) -> None:
    if given.raw("seccomp") is False:
        raise SpecError(f"{keyword}= cannot work with seccomp=False", "Remove one of them.")


def _flag(call: Call, given: CallArguments, keyword: str) -> bool:
    return given.required(keyword, bool)


def _function(call: Call, given: CallArguments, keyword: str) -> Callback | None:
    return given.function(keyword)


KEYWORDS: dict[str, Callable[[Call, CallArguments, str], Any]] = {
    "args": _texts,
    "env": _env,
    "cwd": _cwd,
    "user": _text,
    "depends_on": _depends_on,
    "healthcheck": _healthcheck,
    "observe": _observe,
    "ops": _ops,
    "seccomp": _flag,
    "syscalls": _syscalls,
    "files": _files,
    "volumes": _volumes,
    "nondeterministic_ok": categories,
    "clock": _clock,
    "rand": _rand,
    "reuse": _flag,
    "seed": _function,
    "reset": _function,
}
