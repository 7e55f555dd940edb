"""The image of the current tree, and containers of it that a test leaves none of."""

import functools
import subprocess
import tempfile
import uuid

from tests.harness import Run
from tests.images import base_image, building, docker
from tests.support import ROOT

TAG = "faultbox-test:latest"
OWNER = (4321, 4322)
# Hosts with AppArmor would otherwise refuse the mount behind a service's own /proc.
UNCONFINED = ("--security-opt", "apparmor=unconfined")
LEAST = ("--cap-add", "SYS_ADMIN", "--cap-add", "SYS_PTRACE", *UNCONFINED)


@functools.cache
def faultbox_image():
    base_image()
    with building("faultbox"):
        run(ROOT / "image" / "build", TAG, timeout=1200).expect(0)
        return docker("image", "inspect", "--format", "{{.Id}}", TAG)


def shared_cache():
    """An option that spares each container compiling eBPF. The Compose examples still do."""
    return f"--volume={_cache_folder().name}:/var/cache"


@functools.cache
def _cache_folder():
    return tempfile.TemporaryDirectory(prefix="ebpf-cache-")


def run(*command, timeout=180, **options):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, **options
    )
    return Run(done.returncode, done.stdout, done.stderr)


def owner(path):
    status = path.lstat()
    return status.st_uid, status.st_gid


def mounted(**folders):
    return [f"--volume={folder}:/{name}" for name, folder in folders.items()]


class Containers:
    def __init__(self, image):
        self.image = image
        self.label = f"faultbox.test={uuid.uuid4().hex}"

    def faultbox(self, *words, options=()):
        """Runs the image to its end. It has no network, unless the options give it one."""
        network = [] if "--network" in options else ["--network", "none"]
        start = ["docker", "run", "--rm", "--label", self.label, *network, *options]
        return run(*start, shared_cache(), self.image, *words)

    def shell(self, script, options=()):
        return self.faultbox("-ec", script, options=["--entrypoint", "sh", *options])

    def start(self, *words, options=(), image=None):
        start = ["run", "--detach", "--label", self.label, "--network", "none", *options]
        return docker(*start, *([image] if image else [shared_cache(), self.image]), *words)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if left := docker("ps", "--all", "--quiet", "--filter", f"label={self.label}").split():
            docker("rm", "--force", "--volumes", *left)
