"""What specs written for other versions of Faultbox may use, and this one refuses by name."""

from fnmatch import fnmatchcase
from typing import Literal

from faultbox.model.errors import SpecError

Kind = Literal["name", "keyword", "library"]

_PROTOCOL_FAULTS = "Use a protocol rule such as drop(), delay(delay=) or throttle()."
_PROGRAMS = "Give the service a program to start: service(name, binary, ...)."
_OBSERVE = 'Write observe.stdout(decoder=decoder("json")).'

# Kind, globs and what to do instead. A keyword is written builtin.keyword.
_TABLE: tuple[tuple[Kind, str, str], ...] = (
    ("name", "duplicate packet_* bandwidth mtu", _PROTOCOL_FAULTS),
    ("keyword", "*.topic", ""),
    ("name", "remotes grpc_*", _PROGRAMS),
    ("library", "mocks/kafka* mocks/mongo* mocks/grpc* mocks/jwt*", _PROGRAMS),
    ("keyword", "mock_service.tls mock_service.openapi mock_service.descriptors", ""),
    ("name", "client watch watch_start watch_stop tls_cert jwt_*", ""),
    ("keyword", "interface.tls interface.spec", ""),
    ("name", "stdout stderr json_decoder logfmt_decoder regex_decoder", _OBSERVE),
    ("name", "set", "Use the keys of a dict."),
    ("name", "bytes", "Use a string."),
)

_WORDING: dict[Kind, str] = {
    "name": '"{}"',
    "library": '"@faultbox/{}"',
    "keyword": "{}",
}


def find(kind: Kind, name: str, shown: str = "") -> SpecError | None:
    for listed_kind, globs, instead in _TABLE:
        if listed_kind == kind and any(fnmatchcase(name, glob) for glob in globs.split()):
            what = _WORDING[kind].format(shown or name)
            return SpecError(f"{what} is not supported by this version of Faultbox", instead)
    return None


def refuse(kind: Kind, name: str, shown: str = "") -> None:
    if error := find(kind, name, shown):
        raise error


def refuse_keyword(builtin: str, keyword: str) -> None:
    if f"{builtin}.{keyword}" in _KEYWORDS or f"*.{keyword}" in _KEYWORDS:
        refuse("keyword", f"{builtin}.{keyword}", f"{builtin}({keyword}=)")


_KEYWORDS = frozenset(g for kind, globs, _ in _TABLE if kind == "keyword" for g in globs.split())
