"""Checks a command line against a command's signature, then lets fire bind it.

Left alone, fire runs a command before it notices an unknown flag, reads values as Python, keeps
only the last of a repeated flag, and lets a switch swallow the next word. So it is only shown
`--name=LITERAL` and quoted positionals, and it calls a stand-in for the command.
"""

import functools
import inspect
import re
from collections import deque
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from faultbox.cli.help import PROGRAM_PARAMETER, flag_name
from faultbox.model.errors import UsageError, did_you_mean

SEVERAL_BUNDLES = "A pattern such as run-*.fb may have matched several bundles. Name them in full."
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Slot(msgspec.Struct, frozen=True):
    """A parameter. `kind` is the type of one value, without `Sequence` or `| None`."""

    name: str
    label: str
    kind: Any
    optional: bool
    repeatable: bool
    required: bool

    def convert(self, text: str) -> str | int | bool:
        if self.kind is str:
            return text
        if self.kind is int:
            if not re.fullmatch(r"[-+]?[0-9]{1,100}", text):
                raise UsageError(f'{self.label} takes a whole number, not "{text}"')
            return int(text)
        if self.kind is bool:
            if text.lower() not in _TRUTH:
                raise UsageError(f'{self.label} takes true or false, not "{text}"')
            return _TRUTH[text.lower()]
        choices = get_args(self.kind)
        if text not in choices:
            raise UsageError(f'{self.label} cannot be "{text}"', did_you_mean(text, choices))
        return text


def bind(
    name: str, function: Callable[..., int], words: Sequence[str], rest: Sequence[str] = ()
) -> Callable[[], int]:
    """The command with its arguments, not yet run. `rest` is what followed "--"."""
    parameters = dict(inspect.signature(function, eval_str=True).parameters)
    takes_program = parameters.pop(PROGRAM_PARAMETER, None) is not None
    slots = {parameter: _slot(parameter) for parameter in parameters.values()}
    flags = {slot.label: slot for key, slot in slots.items() if key.kind is key.KEYWORD_ONLY}
    places = [slot for slot in slots.values() if slot.label not in flags]

    texts, keywords = _read_flags(name, flags, words)
    if takes_program:
        keywords[PROGRAM_PARAMETER] = tuple(rest)
    else:
        texts += rest
    hint = f'See "faultbox {name} --help".'
    if len(texts) > len(places) and not (places and places[-1].repeatable):
        if takes_program:
            hint = 'Put the program and its arguments after "--".'
        elif sum(text.endswith(".fb") for text in texts) > 1:
            hint = SEVERAL_BUNDLES
        raise UsageError(f'{name} does not expect the argument "{texts[len(places)]}"', hint)
    for slot in (*places[len(texts) :], *flags.values()):
        if slot.required and slot.name not in keywords:
            raise UsageError(f"{name} needs {slot.label}", hint)
    values = [places[min(index, len(places) - 1)].convert(text) for index, text in enumerate(texts)]
    return _through_fire(function, values, keywords)


def _slot(parameter: inspect.Parameter) -> _Slot:
    kind = parameter.annotation
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    (kind,) = (member for member in members if member is not NoneType)
    variadic = parameter.kind is parameter.VAR_POSITIONAL
    if listed := get_origin(kind) is Sequence:
        (kind,) = get_args(kind)
    if kind not in (str, int, bool) and get_origin(kind) is not Literal:
        raise TypeError(f"a command cannot take {parameter}")
    is_flag = parameter.kind is parameter.KEYWORD_ONLY
    return _Slot(
        name=parameter.name,
        label=flag_name(parameter.name) if is_flag else parameter.name.rstrip("_").upper(),
        kind=kind,
        optional=NoneType in members,
        repeatable=listed or variadic,
        required=parameter.default is parameter.empty and not variadic,
    )


def _read_flags(
    command: str, flags: dict[str, _Slot], words: Sequence[str]
) -> tuple[list[str], dict[str, Any]]:
    """The words that are not flags, and the flags' values by parameter name."""
    negations = {
        f"--no-{label[2:]}": slot
        for label, slot in flags.items()
        if slot.kind is bool and slot.optional
    }
    positionals: list[str] = []
    keywords: dict[str, Any] = {}
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        if word == "-" or not word.startswith("-"):
            positionals.append(word)
            continue
        written, equals, text = word.partition("=")
        label = written.replace("_", "-")
        slot = flags.get(label) or negations.get(label)
        if slot is None:
            known = (*flags, *negations, "--debug", "--help")
            raise UsageError(f'{command} has no flag "{written}"', did_you_mean(label, known))
        if not equals and slot.kind is bool:
            text = "true"
        elif not equals:
            if not remaining or remaining[0].startswith("--"):
                raise UsageError(f"{label} needs a value", f"Write {label} VALUE or {label}=VALUE.")
            text = remaining.popleft()
        value = slot.convert(text) if label in flags else not slot.convert(text)
        if slot.repeatable:
            keywords[slot.name] = (*keywords.get(slot.name, ()), value)
        elif keywords.setdefault(slot.name, value) != value:
            raise UsageError(f"{slot.label} is given twice, with different values", "Keep one.")
    return positionals, keywords


def _through_fire(
    function: Callable[..., int], values: Sequence[object], keywords: dict[str, Any]
) -> Callable[[], int]:
    import fire

    bound: list[Callable[[], int]] = []

    @functools.wraps(function)
    def stand_in(*args: object, **kwargs: object) -> None:
        bound.append(functools.partial(function, *args, **kwargs))

    literals = [*map(ascii, values), *(f"--{key}={value!a}" for key, value in keywords.items())]
    fire.Fire(stand_in, command=literals, name="faultbox")
    return bound[0]
