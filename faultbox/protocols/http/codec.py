"""HTTP/1.1 for the proxy. Rules match a request's `method` and `path`."""

import re
from urllib.parse import unquote

from faultbox.model.errors import SpecError
from faultbox.model.protocol_rules import ProtocolRule
from faultbox.model.wildcards import glob_expression
from faultbox.protocols.conversation import EVERY_ACTION, Codec, glob_pattern
from faultbox.protocols.http.answers import check_answer
from faultbox.protocols.http.heads import TOKEN
from faultbox.protocols.http.requests import Requests

# A "?" is a wildcard only where it cannot be meant as the beginning of a query.
_QUERY = re.compile(r"\?(?:[^/]*$|.*[=&])|#", re.DOTALL)


class _HttpCodec(Codec, frozen=True):
    def check(self, rule: ProtocolRule) -> None:
        super().check(rule)
        for name, glob in rule.matchers:
            _check_glob(name, glob)


def _check_glob(name: str, glob: str) -> None:
    """Refuses one that would never match what it seems to."""
    if name == "method":
        if not re.fullmatch(TOKEN, glob.replace("?", "*")) or "|" in glob:
            raise SpecError(f'method= must be one method, such as "POST", not {glob!r}')
    elif not glob.startswith(("/", "*")):
        raise SpecError(
            f'path= must start with "/" or "*", not {glob!r}', "Leave out the scheme and the host."
        )
    elif _QUERY.search(glob):
        raise SpecError(
            f"path= is matched without the query string or fragment, so {glob!r} cannot match",
            'Remove it. For a wildcard in the last part of a path, use "*".',
        )


def _pattern(name: str, glob: str) -> re.Pattern[str]:
    if name == "method":
        return glob_pattern(name, glob)
    # Paths are decoded before they are matched, so "%20" and " " are the same.
    return re.compile(glob_expression(glob, unquote), re.DOTALL)


CODEC = _HttpCodec(
    "http",
    matchers=("method", "path"),
    actions=EVERY_ACTION,
    converse=Requests,
    pattern=_pattern,
    check_answer=check_answer,
)
