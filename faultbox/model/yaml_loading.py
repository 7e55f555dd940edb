"""PyYAML's loading, with every fault of a document raised as a YAMLError."""

from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"


class LenientLoader(yaml.SafeLoader):
    """YAML allows tabs at the end of a line and before a comment, and PyYAML does not."""

    def scan_to_next_token(self) -> None:
        while True:
            super().scan_to_next_token()
            blanks = 0
            while self.peek(blanks) in " \t":
                blanks += 1
            if not blanks or self.peek(blanks) not in "#\r\n\0":
                return
            self.forward(blanks)


def load_yaml(content: str | bytes, base: Any) -> Any:
    """`base` is a safe loader's class. Times stay as they were written."""
    loader: Any = type("Loader", (base,), {})
    loader.add_constructor(f"{_TAG}timestamp", base.construct_yaml_str)
    for kind in ("bool", "int", "float"):
        construct = base.yaml_constructors[_TAG + kind]
        loader.add_constructor(_TAG + kind, partial(_checked, kind, construct))
    try:
        return yaml.load(content, loader)
    except (ValueError, OverflowError):
        raise yaml.YAMLError("an escape or a version number is out of range") from None


def _checked(kind: str, construct: Callable[..., object], loader: Any, node: yaml.Node) -> object:
    try:
        value = construct(loader, node)
        # Python reads hexadecimal numbers that are too long for it to print.
        str(value)
    except (ValueError, LookupError, OverflowError):
        problem = f"{node.value[:40]!r} is not a valid {kind}"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
    return value
