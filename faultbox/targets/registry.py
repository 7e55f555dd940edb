"""Which kind of target serves which kind of source."""

from collections.abc import Callable

from faultbox.model.mocks import Mock
from faultbox.model.services import Service
from faultbox.model.sources import Attached, Container, Program, Remote
from faultbox.targets.attach.target import AttachedTarget
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.container import ContainerTarget
from faultbox.targets.mock.target import MockTarget
from faultbox.targets.process import ProcessTarget
from faultbox.targets.remote import RemoteTarget

KINDS: dict[type, Callable[[Service, Surroundings], Target]] = {
    Program: ProcessTarget,
    Attached: AttachedTarget,
    Remote: RemoteTarget,
    Container: ContainerTarget,
    Mock: MockTarget,
}


def create_target(service: Service, surroundings: Surroundings) -> Target:
    return KINDS[type(service.source)](service, surroundings)
