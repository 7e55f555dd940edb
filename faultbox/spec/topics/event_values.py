"""Events as the spec gets them. `_unpack` in events.star makes structs of a batch."""

from collections.abc import Iterable
from typing import Any

import msgspec

from faultbox.model.events import Event
from faultbox.spec.calls import Context
from faultbox.spec.values import REF_FIELD, json_or

BATCH = 500
_METHODS = frozenset(
    [
        "happens_before",
        "happens_after",
        "concurrent_with",
        "same_service_as",
        "duration_since",
        "preceded_by",
        "preceded_by_within",
        "followed_by",
        "followed_by_within",
    ]
)


class _Packer:
    def __init__(self, attributes: frozenset[str]) -> None:
        # A struct has no fallback, so events get "" for every attribute that the spec names.
        self._blanks = dict.fromkeys(sorted(attributes), "")
        self._methods = sorted(attributes & _METHODS)

    def pack(self, events: Iterable[Event]) -> list[Any]:
        # Each value that crosses into Starlark costs a call of json.dumps, so these go as one text.
        # The fields cannot: Starlark's decoder sorts keys and rounds large integers.
        heads, bodies = [], []
        for event in events:
            heads.append((event.seq, event.type, event.event_type, event.service, event.timestamp))
            bodies.append(_body(event.fields))
        return [self._blanks, self._methods, msgspec.json.encode(heads).decode(), bodies]


def _body(fields: dict[str, str]) -> list[Any]:
    fields.pop(REF_FIELD, None)
    return [fields, json_or(fields["data"], fields)] if "data" in fields else [fields]


def pack(context: Context, events: Iterable[Event]) -> list[Any]:
    return context.state(_Packer, lambda: _Packer(context.sources.attributes)).pack(events)
