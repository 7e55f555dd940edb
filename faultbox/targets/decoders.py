"""Turns a service's log lines into event fields."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import msgspec

from faultbox.model.services import Observer

# Without the look behind, a long word would be read again from each of its letters.
_LOGFMT_PAIR = re.compile(r'(?<![^\s="])([^\s="]++)=("(?>[^"\\]|\\.)*+"|\S*)')


def line_decoder(observer: Observer) -> Callable[[str], dict[str, str]]:
    """A line that does not decode is still an event, with `line` alone."""
    parse = _parser(observer)

    def decode(line: str) -> dict[str, str]:
        record = parse(line)
        if not record:
            return {"line": line}
        fields = {key: _as_text(value) for key, value in record.items()}
        return {"line": line} | fields | {"data": _as_text(record)}

    return decode


def _parser(observer: Observer) -> Callable[[str], dict[str, Any] | None]:
    match observer.decoder:
        case "json":
            return _parse_json
        case "logfmt":
            return lambda line: {key: _unquote(text) for key, text in _LOGFMT_PAIR.findall(line)}
        case "regex":
            search = re.compile(observer.pattern).search
            return lambda line: found.groupdict("") if (found := search(line)) else None
    return lambda line: None


def _parse_json(line: str) -> dict[str, Any] | None:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(line, type=dict[str, Any])
    return None


def _unquote(text: str) -> str:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=str)
    return text


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
