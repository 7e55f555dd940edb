"""match.event, match.any, match.all and match.never."""

from dataclasses import dataclass, field
from typing import Any, Literal

from faultbox.model.errors import Location, SpecError
from faultbox.spec.calls import Builtin, Call, unwrap
from faultbox.spec.topics.event_filter import glob_text
from faultbox.spec.values import Ref

A_MATCHER = "a matcher, such as match.event(type=...)"


@dataclass(frozen=True)
class Matcher:
    kind: Literal["event", "any", "all", "never"]
    globs: tuple[tuple[str, str], ...] = ()
    parts: tuple["Matcher", ...] = ()
    location: Location | None = field(default=None, compare=False)

    def __str__(self) -> str:
        inside = [*(f'{name}="{glob}"' for name, glob in self.globs), *map(str, self.parts)]
        return f"match.{self.kind}({', '.join(inside)})"


EVERY_EVENT = Matcher("event")


def from_globs(globs: dict[str, Any], location: Location | None = None) -> Matcher:
    pairs = tuple((name, glob_text(name, glob)) for name, glob in globs.items())
    return Matcher("event", pairs, location=location)


def given_matcher(name: str, args: list[Any], globs: dict[str, Any]) -> Matcher:
    """For what takes either a matcher or globs."""
    if not args:
        return from_globs(globs)
    if globs or len(args) > 1:
        raise SpecError(f"{name}() takes one matcher, or globs", "Combine them with match.all().")
    return unwrap(args[0], Matcher, f"{name}() takes globs or {A_MATCHER}")


def _match(call: Call) -> Ref:
    kind, *parts = call.args
    if kind == "event":
        if parts:
            raise SpecError("match.event() takes only keywords", 'As in match.event(type="mock").')
        matcher = from_globs(call.kwargs, call.location)
    elif kind == "never":
        if parts or call.kwargs:
            raise SpecError("match.never() takes no arguments", "It matches no event.")
        matcher = Matcher(kind)
    else:
        if call.kwargs or (kind == "any" and not parts):
            raise SpecError(f"match.{kind}() takes matchers", "Put globs in match.event().")
        demand = f"each argument of match.{kind}() must be {A_MATCHER}"
        matcher = Matcher(kind, parts=tuple(unwrap(part, Matcher, demand) for part in parts))
    return call.context.refs.add(matcher, str(matcher))


BUILTINS: dict[str, Builtin] = {"_match": _match}
