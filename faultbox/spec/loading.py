"""Loads a spec: parses its files and runs their top level, to learn its services and tests."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from faultbox.model.errors import SpecError
from faultbox.model.live import Live
from faultbox.model.mocks import Mock
from faultbox.model.services import Service
from faultbox.model.suite import Suite, TestCase
from faultbox.spec.calls import Context
from faultbox.spec.evaluation import Evaluation
from faultbox.spec.host import Host
from faultbox.spec.inputs import Inputs, normalised
from faultbox.spec.interpreter import Interpreter
from faultbox.spec.runaway import try_in_a_copy
from faultbox.spec.sources import Sources
from faultbox.spec.topics.choices import SPLITTING_NAMES, has_met_a_choice
from faultbox.spec.topics.protocol_faults import RULE_NAMES

TOP_LEVEL_SECONDS = 10.0


class Spec:
    def __init__(self, suite: Suite, sources: Sources, top_level_varies: bool) -> None:
        self.suite = suite
        self.sources = sources
        self._top_level_varies = top_level_varies

    def evaluate(self, live: Live, test: TestCase | None = None) -> Evaluation:
        """A fresh copy of the spec's values. Given the test that will run, it skips the others."""
        only = None if self._top_level_varies else test
        return Evaluation(self.sources, self.suite, live, only)


def load_spec(
    path: Path,
    *,
    getenv: Callable[[str], str | None] = os.environ.get,
    relocate: Callable[[Path], Path] = lambda path: path,
    origin: Callable[[Path], Path] = lambda path: path,
) -> Spec:
    """Raises SpecError.

    `relocate` maps the absolute path of each file to the place from which it is read. The paths
    that a relocated file names start from its new folder. `origin` is the reverse.
    """
    inputs = Inputs(getenv, relocate, origin)
    sources = Sources(relocate(normalised(path)), inputs)
    context = Context(sources)
    if sources.may_repeat:
        # An endless loop is left for the real run to name.
        try_in_a_copy(lambda: _run_top_level(Context(sources, quiet=True), TOP_LEVEL_SECONDS / 5))
    _run_top_level(context, TOP_LEVEL_SECONDS)
    suite = Suite(
        path=sources.root.path,
        services=context.services,
        tests=tuple(context.tests[name] for name in sorted(context.tests)),
        contract=context.contract,
        words=sources.words | (sources.called & {"power_cut"}),
        files=inputs.files,
        getenv=inputs.variables,
        has_choices=not SPLITTING_NAMES.isdisjoint(sources.names | sources.words),
        needs_proxy=_needs_proxy(sources, context.services.values()),
    )
    return Spec(suite, sources, top_level_varies=has_met_a_choice(context))


def _run_top_level(context: Context, seconds: float) -> None:
    """The time is the processor's, so that a busy machine fails no spec."""
    deadline = time.thread_time() + seconds

    def overdue() -> SpecError | None:
        if time.thread_time() - context.sources.inputs.seconds_decoding < deadline:
            return None
        return SpecError(
            f"the top level of the spec was still running after {seconds:g} s",
            "Look for an endless loop here.",
        )

    Interpreter(Host(context), overdue).run_top_level()


def _needs_proxy(sources: Sources, services: Iterable[Service]) -> bool:
    """Pools connect before any fault is armed, so this must be known before the tests run."""
    names_address = any(name.startswith("proxy_") for name in sources.attributes)
    has_mock = any(isinstance(service.source, Mock) for service in services)
    return names_address or has_mock or not RULE_NAMES.isdisjoint(sources.called)
