"""Which kind of target serves which kind of source."""

from collections.abc import Callable

from faultbox.model.services import Service
from faultbox.model.sources import Program
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.process import ProcessTarget

KINDS: dict[type, Callable[[Service, Surroundings], Target]] = {
    Program: ProcessTarget,
}


def create_target(service: Service, surroundings: Surroundings) -> Target:
    return KINDS[type(service.source)](service, surroundings)
