"""What a detector is given, and what it gives back."""

from collections.abc import Callable

import msgspec

from faultbox.model.addresses import AddressBook
from faultbox.model.observations import Observation, Phase, Territory
from faultbox.model.places import Places
from faultbox.model.services import Service


class Scope(msgspec.Struct, frozen=True):
    """What the spec declares, as one service sees it."""

    service: Service
    service_names: frozenset[str]
    addresses: AddressBook
    places: Places
    territory: Territory
    # When it is, a program's own clock syscalls cannot be told from its library's.
    vdso_hidden: bool = False


class Finding(msgspec.Struct, frozen=True):
    # The same text in every run.
    detail: str
    # Why it never fails a test; empty for a real leak.
    harmless: str = ""
    # Whether it fails a test even when the spec declares no contract.
    enforced_by_default: bool = True


Detector = Callable[[Observation, Scope], Finding | None]


def outside_the_test(observation: Observation) -> str:
    return {Phase.STARTING: "start-up", Phase.STOPPING: "shutdown"}.get(observation.phase, "")
