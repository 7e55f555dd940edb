"""Keeps secrets out of what a run writes."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import quote, quote_plus, unquote

from faultbox.model.suite import Suite

MASK = "[masked]"
SHORTEST_SECRET = 8
_SHORTEST_START = 4
_ELLIPSIS = "..."

_SECRET_NAME = re.compile(
    r"PASSW(?:OR)?D|PASSPHRASE|SECRET|TOKEN|CREDENTIAL|AUTHORIZATION|COOKIE|.PWD"
    r"|(?:KEYS?|PASS|AUTH|SALT)(?![A-Z])",
    re.IGNORECASE,
)
# A password runs to the last "@" before the path. Some JSON encoders write "/" as "\/".
_URL_PASSWORD = re.compile(r'(:(?://|\\/\\/)[^\s:/"]{0,256}:)([^\s/"]{1,2048})@')
_GO_JSON_ESCAPES = str.maketrans({"<": r"\u003c", ">": r"\u003e", "&": r"\u0026"})


class Masker:
    def __init__(
        self, secrets: Iterable[str] = (), *, enabled: bool = True, source: bytes = b""
    ) -> None:
        """`source` is the spec's text, which a bundle holds verbatim."""
        self._enabled = enabled
        long_enough = {secret for secret in secrets if len(secret) >= SHORTEST_SECRET}
        forms = {form for secret in long_enough for form in _spellings(secret)}
        self._secrets = _any_of(forms)
        self._unpublished = _any_of(form for form in forms if os.fsencode(form) not in source)
        self._forms = sorted(forms)
        self._in_json = {os.fsencode(_json_escaped(form[:_SHORTEST_START])) for form in forms}

    @classmethod
    def for_suite(cls, suite: Suite, enabled: bool = True) -> Self:
        """Call it after the tests have run, since they may call `getenv` too."""
        variables = [(name, value) for name, value in suite.getenv.items() if value]
        values = [value for _, value in variables]
        for service in suite.services.values():
            variables += service.env.items()
            values += [*service.env.values(), *service.args]
        secrets = [value for name, value in variables if _SECRET_NAME.search(name)]
        # Programs inherit our environment. Names such as OLDPWD and SSH_AUTH_SOCK hold only paths.
        secrets += [
            value
            for name, value in os.environ.items()
            if _SECRET_NAME.search(name) and not (os.path.isabs(value) and os.path.exists(value))
        ]
        # Output becomes events line by line, so each line of a key must be known by itself.
        secrets += [line.strip() for secret in secrets for line in secret.splitlines()]
        for value in values:
            for _, password in _URL_PASSWORD.findall(value):
                secrets += [password, unquote(password)]
        return cls(secrets, enabled=enabled, source=b"\0".join(suite.files.values()))

    def text(self, text: str) -> str:
        return self._mask(text, self._secrets)

    def identifier(self, text: str) -> str:
        """For names that replay looks up: what the spec itself spells out is left readable."""
        return self._mask(text, self._unpublished)

    def raw(self, content: bytes) -> bytes:
        """Masks bytes that need not be UTF-8, and changes no others."""
        text = content.decode("utf-8", "surrogateescape")
        return self.text(text).encode("utf-8", "surrogateescape")

    def values(self, document: Any) -> Any:
        """A copy of JSON-like data with its strings masked, so that its encoding stays valid."""
        if isinstance(document, str):
            return self.text(document)
        if isinstance(document, dict):
            return {key: self.values(value) for key, value in document.items()}
        if isinstance(document, list | tuple):
            return [self.values(item) for item in document]
        return document

    def may_change(self, encoded: bytes) -> bool:
        """A quick test of UTF-8 JSON: False when no string in it needs masking."""
        if not self._enabled:
            return False
        has_url = b"@" in encoded and (b"://" in encoded or rb":\\/" in encoded)
        return has_url or any(form in encoded for form in self._in_json)

    def _mask(self, text: str, secrets: re.Pattern[str] | None) -> str:
        if not self._enabled:
            return text
        if secrets:
            *shortened, rest = secrets.sub(MASK, text).split(_ELLIPSIS)
            text = _ELLIPSIS.join([*map(self._mask_end, shortened), rest])
        return _URL_PASSWORD.sub(rf"\1{MASK}@", text) if "@" in text else text

    def _mask_end(self, text: str) -> str:
        """For text that was cut short, perhaps in the middle of a secret."""
        for form in self._forms:
            start = text.find(form[:_SHORTEST_START], max(0, len(text) - len(form)))
            while start >= 0:
                if form.startswith(text[start:]):
                    return text[:start] + MASK
                start = text.find(form[:_SHORTEST_START], start + 1)
        return text


def _json_escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _spellings(secret: str) -> set[str]:
    """The secret as programs print it: plain, in JSON (also nested), in a repr and in a URL."""
    escaped = {_json_escaped(secret), json.dumps(secret)[1:-1]}
    escaped |= {form.translate(_GO_JSON_ESCAPES) for form in escaped}
    escaped |= {form.replace("/", r"\/") for form in escaped}
    escaped |= {_json_escaped(form) for form in escaped}
    raw = os.fsencode(secret)
    return {secret, *escaped, repr(secret)[1:-1], quote(raw), quote(raw, ""), quote_plus(raw)}


def _any_of(forms: Iterable[str]) -> re.Pattern[str] | None:
    longest_first = sorted(forms, key=lambda form: (-len(form), form))
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None
