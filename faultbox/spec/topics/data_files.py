"""load_file, load_json and load_yaml."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from faultbox.model.errors import SpecError
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.inputs import MEGABYTE
from faultbox.spec.values import MAX_DATA_DEPTH, portable

MAX_DATA_BYTES = 50 * MEGABYTE
MAX_ALIASED_VALUES = 1_000_000


def _load(decode: Callable[[str], Any], form: str, call: Call) -> object:
    written = call.bind("path").required("path", str)
    inputs = call.context.sources.inputs
    try:
        return inputs.decoded(inputs.find(call.folder, written), written, MAX_DATA_BYTES, decode)
    except UnicodeDecodeError:
        raise SpecError(f'"{written}" is not UTF-8 text', "Save it as UTF-8.") from None
    except RecursionError:
        problem = f"it is nested more than {MAX_DATA_DEPTH} deep"
    except ValueError as error:
        problem = " ".join(str(error).split())
    raise SpecError(f'cannot read "{written}" as {form}: {problem}')


def _from_json(text: str) -> object:
    return portable(json.loads(text))


def _from_yaml(text: str) -> object:
    import yaml

    from faultbox.model.yaml_loading import load_yaml

    loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_yaml_size(yaml.parse(text, loader))
        return portable(load_yaml(text, loader))
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None


def _check_yaml_size(events: Any) -> None:
    """Deep nesting would crash the loader, and aliases of aliases would fill the memory."""
    import yaml

    values = aliased = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
        if len(opened) > MAX_DATA_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DATA_DEPTH} deep")
        if aliased > MAX_ALIASED_VALUES:
            raise ValueError(f"its aliases repeat more than {MAX_ALIASED_VALUES:,} values")


BUILTINS: dict[str, Builtin] = {
    "load_file": partial(_load, str, "text"),
    "load_json": partial(_load, _from_json, "JSON"),
    "load_yaml": partial(_load, _from_yaml, "YAML"),
}
