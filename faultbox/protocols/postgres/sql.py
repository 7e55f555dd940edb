"""As much of SQL as matching needs: globs, and where a statement ends."""

import re

from faultbox.model.wildcards import with_gaps

_GLOB_TOKEN = re.compile(r"\?|\$\d+|\w+|\s+|.", re.DOTALL)
_SQL_TOKEN = re.compile(
    r"""
      --[^\r\n]* | /\* | ;
    | [eE]'(?>[^'\\]++|\\.|'')*+'? | '[^']*'? | "[^"]*"?
    | (\$(?:[^\W\d]\w*)?\$) .*? (?:\1|\Z)
    | \w[\w$]*
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_WRITE = re.compile(
    r"""
      (?:insert|update|delete|merge|truncate|create|alter|drop)\b
    | with\b.*?[()]\s*(?:insert\s+into|update|delete\s+from|merge\s+into)\b
    | copy\s+[^(\s].*?\bfrom\b
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_END = re.compile(
    r"(commit|end|rollback|abort)(\s+(work|transaction))?(\s+and\s+(no\s+)?chain)?", re.IGNORECASE
)


def query_pattern(glob: str) -> re.Pattern[str]:
    """Ignores case, spacing, a final `;`, and `?` against `$1`. Only `*` is a wildcard."""
    first, *rest = map(_literal, re.split(r"\*+", glob.strip().rstrip("; \t\r\n")))
    # A star takes the spacing after it, which would otherwise be read again from each of its bytes.
    parts = [rf"\s*+{first}", *(rf"(?!\s){part}" for part in rest)]
    ending = "" if rest and not rest[-1] else r"[\s;]*+"
    return re.compile(with_gaps(parts) + ending, re.DOTALL | re.IGNORECASE)


def _literal(text: str) -> str:
    parts = []
    for token in _GLOB_TOKEN.findall(text):
        if token.isspace():
            # Spacing is ignored, but two words do not become one.
            parts.append(r"(?:(?<!\w)|(?!\w))")
        elif token == "?" or (token[0] == "$" and token[1:]):
            parts.append(r"(?:\?|\$\d++)")
        else:
            parts.append(re.escape(token))
    return r"\s*+".join(parts)


def statements(text: str) -> list[str]:
    """Each statement of a query, with a space in place of each comment."""
    if not any(mark in text for mark in (";", "--", "/*")):
        return [text.strip()]
    found: list[list[str]] = [[]]
    kept = position = 0
    while token := _SQL_TOKEN.search(text, position):
        position = _comment_end(text, token.start()) if token[0] == "/*" else token.end()
        if token[0].startswith((";", "--", "/*")):
            found[-1] += (text[kept : token.start()], " ")
            kept = position
        if token[0] == ";":
            found.append([])
    found[-1].append(text[kept:])
    return [statement for parts in found if (statement := "".join(parts).strip())]


def _comment_end(text: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(text)


def writes(statement: str) -> bool:
    return bool(_WRITE.match(statement))


def ends_transaction(statement: str) -> bool:
    return bool(_END.fullmatch(statement))
