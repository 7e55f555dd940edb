"""A loaded spec, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from faultbox.model.callback import Callback
from faultbox.model.determinism import Contract
from faultbox.model.errors import Location
from faultbox.model.services import Service

DEFAULT_TEST_TIMEOUT = 30.0


@dataclass(frozen=True)
class TestCase:
    __test__ = False

    name: str
    body: Callback
    location: Location | None = None
    timeout: float = DEFAULT_TEST_TIMEOUT


@dataclass(frozen=True)
class Suite:
    # The root spec, absolute.
    path: Path
    # By name, each after those that it depends on.
    services: Mapping[str, Service]
    # In name order.
    tests: tuple[TestCase, ...]
    # Every keyword and string in the loaded files: an over-estimate of what rules will name.
    words: frozenset[str] = frozenset()
    # Every local file that was loaded or read, by absolute path. Grows while tests run.
    files: dict[Path, bytes] = field(default_factory=dict)
    # What `getenv` answered; None for an unset variable. Grows while tests run.
    getenv: dict[str, str | None] = field(default_factory=dict)
    contract: Contract = Contract()
    # Whether any loaded file names a protocol rule, a partition, a proxy address or a mock.
    needs_proxy: bool = False
