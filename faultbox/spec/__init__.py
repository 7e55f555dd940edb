"""Starlark in, model objects out. Reaches a running test only through `model.live.Live`."""

from faultbox.spec.evaluation import Evaluation
from faultbox.spec.loading import Spec, load_spec

__all__ = ["Evaluation", "Spec", "load_spec"]
