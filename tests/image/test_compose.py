"""The Compose examples, run as their readers would run them."""

import os
import shutil
import uuid
from contextlib import contextmanager

import pytest

from tests.image.containers import LEAST, OWNER, UNCONFINED, faultbox_image, mounted, owner, run
from tests.images import base_image, docker
from tests.support import ROOT, need_program
from tests.tools import need_tool

MECHANISMS = {"wrapped": "faulted with seccomp-notify", "unmodified": "faulted with ptrace"}


def compose_command(newest):
    """Debian's Compose is 1.29, so where that is the one installed, a newer one is fetched."""
    if run("docker", "compose", "version").code == 0:
        return ["docker", "compose"]
    name = "docker-compose"
    return [need_tool(name, name) if newest else need_program(name)]


class Stack:
    def __init__(self, folder, example, newest):
        self.folder, self.example = folder, example
        self.name = f"faultbox-test-{uuid.uuid4().hex[:8]}"
        self._variables = {"BASE": base_image(), "FAULTBOX_IMAGE": faultbox_image()}
        self._command = compose_command(newest)

    def compose(self, *words):
        file = self.folder / self.example / "compose.yaml"
        variables = os.environ | self._variables | {"COMPOSE_PROJECT_NAME": self.name}
        return run(*self._command, "-f", file, *words, env=variables, timeout=900)

    def running(self):
        wanted = f"label=com.docker.compose.project={self.name}"
        listing = '{{.Label "com.docker.compose.service"}} {{.ID}}'
        lines = docker("ps", "--filter", wanted, "--format", listing).splitlines()
        return dict(line.split() for line in lines)


@contextmanager
def stack_of(example, temporary, newest=False):
    folder = temporary / "compose-examples"
    shutil.copytree(ROOT / "compose-examples", folder, ignore=shutil.ignore_patterns("*.fb"))
    stack = Stack(folder, example, newest)
    os.chown(folder, *OWNER)
    try:
        # Compose 1.29 would otherwise keep an image of older sources.
        stack.compose("build").expect(0)
        yield stack
    finally:
        stack.compose("--profile", "faultbox", "down", "--volumes").expect(0)


def check_verdict(stack, code, summary):
    done = stack.compose("run", "--rm", "faultbox")
    output = done.stdout + done.stderr
    assert done.code == code, output
    assert MECHANISMS[stack.example] in output
    assert summary in output
    assert "not eBPF" not in output


@pytest.mark.parametrize(
    ("example", "newest"), [("wrapped", False), ("unmodified", False), ("wrapped", True)]
)
def test_an_example_passes_and_names_its_mechanism(tmp_path, example, newest):
    with stack_of(example, tmp_path, newest) as stack:
        check_verdict(stack, 0, "2 passed, 0 failed")
        (bundle,) = stack.folder.glob("*.fb")
        assert owner(bundle) == OWNER
        assert set(stack.running()) == {"api", "redis"}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with stack_of("unmodified", tmp_path_factory.mktemp("stack")) as stack:
        stack.compose("up", "--detach").expect(0)
        yield stack


class TestAStackThatIsUp:
    def sidecar(self, containers, stack, *options, shared_network=False):
        api = f"container:{stack.running()['api']}"
        options += ("--pid", api, "--network", api if shared_network else f"{stack.name}_default")
        options += (*UNCONFINED, *mounted(workspace=stack.folder))
        return containers.faultbox("test", "--no-bundle", "--require-faults", options=options)

    def test_up_leaves_the_sidecar_out(self, stack):
        assert set(stack.running()) == {"api", "redis"}
        assert not list(stack.folder.glob("*.fb"))

    @pytest.mark.parametrize(
        ("held", "missing"), [("SYS_ADMIN", "SYS_PTRACE"), ("SYS_PTRACE", "SYS_ADMIN")]
    )
    def test_each_capability_is_needed(self, containers, stack, held, missing):
        done = self.sidecar(containers, stack, "--cap-add", held).expect(2)
        assert f"--cap-add {missing}" in done.stderr

    def test_of_dockers_own_capabilities_one_is_needed(self, containers, stack):
        options = ("--cap-drop", "ALL", "--cap-add", "DAC_OVERRIDE", *LEAST)
        assert "not eBPF" not in self.sidecar(containers, stack, *options).expect(0).stderr

    def test_ptrace_alone_faults_a_target_whose_network_is_shared(self, containers, stack):
        done = self.sidecar(containers, stack, "--cap-add", "SYS_PTRACE", shared_network=True)
        assert "DETECTION_INCOMPLETE" in done.expect(0).stderr

    def test_a_failure_is_composes_exit_status(self, stack):
        spec = stack.folder / "faultbox.star"
        original = spec.read_text()
        try:
            spec.write_text(original.replace("503", "201"))
            check_verdict(stack, 2, "1 passed, 1 failed")
        finally:
            spec.write_text(original)
