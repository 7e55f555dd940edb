"""The builtins, by topic.

A topic is a module with a `BUILTINS` table, listed here. Each name in a table becomes a function of
the spec language, unless it starts with an underscore or holds a dot. What must happen in Starlark
(calling a spec's function, comparing its values) goes in a `.star` file of the module's name, whose
definitions replace those functions and reach the table through `_call`.

Their order is free: no name is in two tables, and the top level of a `.star` file uses only itself
and `core.star`.
"""

import re
from functools import cache
from pathlib import Path

from faultbox.spec.calls import Builtin
from faultbox.spec.topics import (
    assertions,
    awaiting,
    choices,
    concurrency,
    data_files,
    determinism,
    events,
    expectations,
    fault_assumptions,
    language,
    matchers,
    mocks,
    observers,
    outages,
    properties,
    protocol_faults,
    queries,
    readiness,
    scenarios,
    service_sources,
    services,
    steps,
    syscall_faults,
    tests,
)

_TOPICS = (
    assertions,
    awaiting,
    choices,
    concurrency,
    data_files,
    determinism,
    events,
    expectations,
    fault_assumptions,
    language,
    matchers,
    mocks,
    observers,
    outages,
    properties,
    protocol_faults,
    queries,
    readiness,
    scenarios,
    service_sources,
    services,
    steps,
    syscall_faults,
    tests,
)
_PUBLIC_DEFINITION = re.compile(r"^(?:def )?([a-z]\w*)(?:\(| =)", re.MULTILINE)

BUILTINS: dict[str, Builtin] = {
    name: builtin for topic in _TOPICS for name, builtin in topic.BUILTINS.items()
}


def prelude_files() -> list[Path]:
    folder = Path(__file__).parent
    return [folder.parent / "core.star", *sorted(folder.glob("*.star"))]


@cache
def prelude() -> str:
    written = "\n".join(path.read_text(encoding="utf-8") for path in prelude_files())
    defined = _PUBLIC_DEFINITION.findall(written)
    plain = (name for name in BUILTINS if re.fullmatch(r"[a-z]\w*", name) and name not in defined)
    return written + "".join(f'{name} = _builtin("{name}")\n' for name in plain)


def public_names() -> list[str]:
    return _PUBLIC_DEFINITION.findall(prelude())
