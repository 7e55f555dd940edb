"""What `check` and `plan` want to know about a spec's text."""

from collections.abc import Iterator

import msgspec
import starlark

from faultbox.model.errors import Location
from faultbox.model.services import Service
from faultbox.spec.calls import Call, Context, holds
from faultbox.spec.host import Host
from faultbox.spec.interpreter import Interpreter
from faultbox.spec.sources import Sources

_LIST_VARIABLES = """
def _list_variables():
    for file, exports in _files.items():
        for name, value in exports.items():
            held = [("", value)]
            if type(value) in ("list", "tuple", "dict"):
                pairs = value.items() if type(value) == "dict" else enumerate(value)
                held = [("[%r]" % k, v) for k, v in pairs if type(k) in ("int", "string")]
            for lookup, item in held:
                if type(item) == "struct" and hasattr(item, "_faultbox_ref"):
                    _call("_variable", (file, name, lookup, item))

_list_variables()
"""


class Variable(msgspec.Struct, frozen=True):
    # Relative to the root spec's folder.
    file: str
    name: str
    # Such as "[0]", where the variable holds a list or a dict.
    lookup: str


def lint(sources: Sources) -> Iterator[tuple[Location, str]]:
    """Starlark's own warnings about the user's files."""
    for source in sources.in_load_order:
        if source.path not in sources.inputs.files:
            continue
        for found in source.wrapped.parsed.tree.lint():
            # Here a load means the same wherever it stands.
            harmless = found.short_name == "misplaced-load"
            if found.severity != starlark.EvalSeverity.Disabled and not harmless:
                line = found.resolved_location.span.begin.line + 1
                yield Location(source.name, line), f"{found.problem} ({found.short_name})"


def service_variables(sources: Sources) -> dict[str, Variable]:
    """By service, a public variable that holds it: one of the root file's if there is one."""
    found: list[tuple[str, Variable]] = []

    class Listener(Host):
        def _run(self, call: Call) -> object:
            if call.name != "_variable":
                return super()._run(call)
            file, name, lookup, value = call.args
            if holds(value, Service):
                found.append((value.value.name, Variable(file, name, lookup)))
            return None

    interpreter = Interpreter(Listener(Context(sources, quiet=True)), lambda: None)
    interpreter.run_top_level()
    interpreter.run(_LIST_VARIABLES)
    found.sort(key=lambda each: (each[1].file == sources.root.name, not each[1].lookup))
    return dict(found)
