"""What a mock answers, and which of its routes a request meets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

import msgspec

from faultbox.model.callback import Callback
from faultbox.model.wildcards import with_gaps


class Response(msgspec.Struct, frozen=True):
    body: bytes = b""
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    # Over TCP, text is sent as a line.
    is_text: bool = False
    # Whether it says something that TCP and UDP cannot carry.
    needs_http: bool = False


# A callback takes the request and the interface's protocol, and gives a Response.
Answer = Response | Callback
RedisValue = str | tuple[str, ...] | Mapping[str, str]


@dataclass(frozen=True)
class HttpRoute:
    key: str
    # "*" for any.
    method: str
    # Decoded, with "*" in place of each "{name}".
    glob: str
    answer: Answer

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        runs = ([*map(re.escape, run.split("*"))] for run in self.glob.split("**"))
        return re.compile(with_gaps([with_gaps(run, "[^/]+") for run in runs]), re.DOTALL)

    @property
    def specificity(self) -> tuple[int, int, int, bool]:
        glob = self.glob
        return len(glob.replace("*", "")), -glob.count("**"), -glob.count("*"), self.method != "*"

    def matches(self, method: str, path: str) -> bool:
        return self.method in ("*", method) and bool(self._pattern.fullmatch(path))


class PrefixRoute(msgspec.Struct, frozen=True):
    key: str
    answer: Answer


class Mock(msgspec.Struct, frozen=True):
    """A stand-in that Faultbox itself serves."""

    http_routes: tuple[HttpRoute, ...] = ()
    prefix_routes: tuple[PrefixRoute, ...] = ()
    default: Answer | None = None
    # What a Redis interface holds at the start of each test.
    state: Mapping[str, RedisValue] = msgspec.field(default_factory=dict)

    def http_route(self, method: str, path: str) -> HttpRoute | None:
        """The most specific that matches; among equals, the first."""
        matching = (route for route in self.http_routes if route.matches(method, path))
        return max(matching, key=lambda route: route.specificity, default=None)

    def prefix_route(self, data: bytes) -> PrefixRoute | None:
        matching = (route for route in self.prefix_routes if data.startswith(route.key.encode()))
        return max(matching, key=lambda route: len(route.key), default=None)


def decoded_path(path: str) -> str:
    """Without percent escapes, except that of a slash, which would make a new segment."""
    return "%2F".join(map(unquote, re.split("%2[fF]", path)))
