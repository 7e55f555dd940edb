"""A loaded spec, as plain data."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from faultbox.model.callback import Callback
from faultbox.model.determinism import Contract
from faultbox.model.errors import Location
from faultbox.model.leaves import Leaf
from faultbox.model.services import Service

DEFAULT_TEST_TIMEOUT = 30.0


class TestCase(msgspec.Struct, frozen=True):
    __test__ = False

    name: str
    body: Callback
    location: Location | None = None
    timeout: float = DEFAULT_TEST_TIMEOUT
    # Reaching the timeout is then the way to pass.
    expects_hang: bool = False
    # A rule that never matched then makes a pass `fault_bypassed`.
    require_faults_fire: bool = False
    # The scenario and the fault, for a cell of a matrix.
    cell: tuple[str, str] | None = None


class Suite(msgspec.Struct, frozen=True):
    # The root spec, absolute.
    path: Path
    # By name, each after those that it depends on.
    services: Mapping[str, Service]
    # In name order.
    tests: tuple[TestCase, ...]
    # Every keyword and string in the loaded files: an over-estimate of what rules will name.
    words: frozenset[str] = frozenset()
    # Every local file that was loaded or read, by absolute path. Grows while tests run.
    files: dict[Path, bytes] = msgspec.field(default_factory=dict)
    # What `getenv` answered; None for an unset variable. Grows while tests run.
    getenv: dict[str, str | None] = msgspec.field(default_factory=dict)
    contract: Contract = Contract()
    # Whether any loaded file names a protocol rule, a partition, a proxy address or a mock.
    needs_proxy: bool = False
    # Whether any test may have more than one leaf.
    has_choices: bool = False
    # By test, once they have been planned.
    leaves: dict[str, tuple[Leaf, ...]] = msgspec.field(default_factory=dict)
