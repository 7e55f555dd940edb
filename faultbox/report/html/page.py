"""Puts the data, the style and the scripts into one file, and keeps it small."""

import gzip
import hashlib
import html
import json
from base64 import b64encode
from collections import Counter
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

from faultbox.bundle.reader import Bundle
from faultbox.model.errors import BundleError
from faultbox.report.html.contents import Contents
from faultbox.report.html.document import Detail, document
from faultbox.report.terminal import printable

MOST_BYTES = 5_000_000
_SCRIPTS = ("dom", "events", "parts", "panels", "chart", "explorer", "overview", "test", "app")
# Each is tried in turn, with fewer events too, until the page fits.
_LIMITS = ((2000, 65536), (1000, 16384), (500, 4096), (250, 1024), (120, 256), (120, 0))


class Page(msgspec.Struct, frozen=True):
    content: bytes
    events: int
    shown: int


def render(bundle: Bundle, *, summary: bool = False, full_events: bool = False) -> Page:
    try:
        contents = Contents(bundle, keeps_all=full_events)
        if full_events:
            return _page(document(contents, Detail()))
        for longest_field, log_bytes in _LIMITS:
            page = _page(document(contents, Detail(summary, longest_field, log_bytes)))
            if len(page.content) < MOST_BYTES:
                break
            contents.budget.tighten(4)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise BundleError(
            f"{bundle.path} has an invalid trace.json: {cause}", "Copy the bundle again, unedited."
        ) from error
    return page


def _page(data: dict[str, Any]) -> Page:
    tests = data["tests"]
    style = _asset("report.css")
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    counts = Counter(test["counts_as"] for test in tests)
    verdict = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    # As base64, no text of the bundle can end the element that holds it.
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    text = Template(_asset("page.html")).substitute(
        title=html.escape(printable(f"{verdict or 'No tests'} · {data['bundle']}")),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=b64encode(packed).decode(),
    )
    total, shown = sum(test["total"] for test in tests), sum(len(test["events"]) for test in tests)
    return Page(text.encode(), total, shown)


def _asset(name: str) -> str:
    return files("faultbox.report.html").joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + b64encode(hashlib.sha256(text.encode()).digest()).decode()
