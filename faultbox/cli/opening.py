"""Loads the spec that a command line names."""

import os
from pathlib import Path

from faultbox.model.errors import SpecError
from faultbox.report import github
from faultbox.spec import Spec, load_spec

DEFAULT_SPEC = "faultbox.star"


def open_spec(name: str) -> Spec:
    path = Path(name, DEFAULT_SPEC) if Path(name).is_dir() else Path(name)
    try:
        if name == DEFAULT_SPEC and not os.path.lexists(path):
            raise SpecError(
                f'cannot read "{path.absolute()}": No such file or directory',
                "Name a spec, or write a first one with `faultbox init`.",
            )
        return load_spec(path)
    except SpecError as error:
        github.annotate_error(error, path)
        raise
