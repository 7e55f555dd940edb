"""Which kind of target serves which kind of source."""

from pkgutil import resolve_name

from faultbox.model.mocks import Mock
from faultbox.model.services import Service
from faultbox.model.sources import Attached, Container, Program, Remote
from faultbox.targets.base import Surroundings, Target

# Each is imported when a spec first needs it.
KINDS: dict[type, str] = {
    Program: "faultbox.targets.process:ProcessTarget",
    Attached: "faultbox.targets.attach.target:AttachedTarget",
    Remote: "faultbox.targets.remote:RemoteTarget",
    Container: "faultbox.targets.container:ContainerTarget",
    Mock: "faultbox.targets.mock.target:MockTarget",
}


def create_target(service: Service, surroundings: Surroundings) -> Target:
    target: Target = resolve_name(KINDS[type(service.source)])(service, surroundings)
    return target
