"""Events as the spec gets them. `_unpack` in events.star makes structs of a batch."""

from collections.abc import Iterable
from typing import Annotated, Any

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
_Exact = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]
_decode_flat = msgspec.json.Decoder(dict[str, str | _Exact | bool | None]).decode


class _Packer:
    def __init__(self, attributes: frozenset[str]) -> None:
        # A struct has no fallback, so events get "" for every attribute that the spec names.
        self._blanks = dict.fromkeys(sorted(attributes), "")
        self._methods = sorted(attributes & _METHODS)

    def pack(self, events: Iterable[Event]) -> list[Any]:
        # Each value that crosses into Starlark costs a call of json.dumps, so most go as one text.
        # Starlark's decoder sorts keys and rounds large numbers: dicts go as pairs, and data that
        # is not flat goes apart.
        rows: list[tuple[object, ...]] = []
        apart: list[Any] = []
        for event in events:
            fields = event.fields
            fields.pop(REF_FIELD, None)
            data: list[tuple[str, object]] | int | None = None
            if "data" in fields:
                try:
                    data = [*_decode_flat(fields["data"]).items()]
                except (msgspec.DecodeError, RecursionError, ValueError):
                    data = len(apart)
                    apart.append(json_or(fields["data"], fields))
            head = event.seq, event.type, event.event_type, event.service, event.timestamp
            rows.append((*head, [*fields.items()], data))
        return [self._blanks, self._methods, msgspec.json.encode(rows).decode(), apart]


def pack(context: Context, events: Iterable[Event]) -> list[Any]:
    return context.state(_Packer, lambda: _Packer(context.sources.attributes)).pack(events)
