"""Events as the spec gets them. `_unpack` in events.star makes structs of a batch."""

from collections.abc import Iterable
from typing import Any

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
        return [self._blanks, self._methods, [_row(event) for event in events]]


def _row(event: Event) -> list[Any]:
    fields = event.fields
    fields.pop(REF_FIELD, None)
    row = [event.seq, event.type, event.event_type, event.service, event.timestamp, fields]
    if "data" in fields:
        row.append(json_or(fields["data"], fields))
    return row


def pack(context: Context, events: Iterable[Event]) -> list[Any]:
    return context.state(_Packer, lambda: _Packer(context.sources.attributes)).pack(events)
