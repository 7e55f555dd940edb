"""Help texts. A command's help is read from its source, so nothing it needs is imported."""

import ast
import re
import textwrap
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import NamedTuple

import faultbox

# The keyword-only parameter that receives what follows "--".
PROGRAM_PARAMETER = "command"
_WIDTH = 100
_GLOBAL_FLAGS = (
    ("--debug", "Explain what is happening, and show tracebacks."),
    ("-h, --help", "Show this help."),
)
_VERSION_FLAG = ("--version", "Show the version.")


class Command(NamedTuple):
    # "module:function"
    target: str
    summary: str


def flag_name(parameter: str) -> str:
    return "--" + parameter.rstrip("_").replace("_", "-")


def overview(group: str, commands: Mapping[str, Command]) -> str:
    """The commands of a group, or all of them when `group` is empty."""
    prefix = f"{group} " if group else ""
    rows = [
        (name.removeprefix(prefix), command.summary)
        for name, command in commands.items()
        if name.startswith(prefix)
    ]
    return _paragraphs(
        faultbox.__doc__ or "",
        f"Usage: faultbox {prefix}COMMAND [ARGUMENTS] [FLAGS]",
        _table("Commands", rows),
        _table("Flags", _GLOBAL_FLAGS if group else (*_GLOBAL_FLAGS, _VERSION_FLAG)),
        f'"faultbox {prefix}COMMAND --help" shows a command\'s flags and an example.',
    )


def command_help(name: str, command: Command) -> str:
    function = _definition(command.target)
    description, *parts = re.split(r"^(\w+):\n", ast.get_docstring(function) or "", flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    notes = _notes(sections.pop("Args", ""))
    signature = function.args

    usage, arguments, flags, program = [], [], [], ""
    required = len(signature.args) - len(signature.defaults)
    for index, argument in enumerate([*signature.args, *filter(None, [signature.vararg])]):
        label = argument.arg.rstrip("_").upper() + ("..." if argument is signature.vararg else "")
        usage.append(label if index < required else f"[{label}]")
        arguments.append((label, notes.get(argument.arg, "")))
    for argument in signature.kwonlyargs:
        if argument.arg == PROGRAM_PARAMETER:
            program = " -- PROGRAM [ARGS...]"
            arguments.append(("PROGRAM", notes.get(argument.arg, "")))
        else:
            flags.append((_flag_label(argument), notes.get(argument.arg, "")))
    return _paragraphs(
        description.strip() or command.summary,
        f"Usage: faultbox {' '.join([name, *usage])} [FLAGS]{program}",
        _table("Arguments", arguments),
        _table("Flags", (*flags, *_GLOBAL_FLAGS)),
        *(
            f"{title}:\n{textwrap.indent(textwrap.dedent(text), '  ').rstrip()}"
            for title, text in sections.items()
        ),
    )


def _definition(target: str) -> ast.FunctionDef:
    module, _, name = target.partition(":")
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {module!r}")
    with open(spec.origin, "rb") as source:
        body = ast.parse(source.read()).body
    return next(node for node in body if isinstance(node, ast.FunctionDef) and node.name == name)


def _notes(section: str) -> dict[str, str]:
    """The entries of an `Args:` section, by parameter name."""
    _, *parts = re.split(r"^\*?(\w+):", textwrap.dedent(section), flags=re.M)
    return {key: " ".join(text.split()) for key, text in zip(parts[::2], parts[1::2], strict=True)}


def _flag_label(argument: ast.arg) -> str:
    flag = flag_name(argument.arg)
    annotation = ast.unparse(argument.annotation) if argument.annotation else "str"
    if annotation == "bool":
        return flag
    if annotation == "bool | None":
        return f"--[no-]{flag[2:]}"
    choices = re.findall(r"'([^']*)'", annotation)
    value = "|".join(choices) or ("N" if re.search(r"\bint\b", annotation) else "VALUE")
    return f"{flag} {value}{'...' if annotation.startswith('Sequence') else ''}"


def _table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    if not rows:
        return ""
    column = max(len(label) for label, _ in rows) + 4
    lines = [f"{title}:"]
    for label, text in rows:
        first, *others = textwrap.wrap(text, max(_WIDTH - column, 40)) or [""]
        lines.append(f"  {label}".ljust(column) + first if first else f"  {label}")
        lines += (" " * column + line for line in others)
    return "\n".join(lines)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
