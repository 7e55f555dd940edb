"""A git checkout with capsules in it, and a state folder of its own for leases."""

import os
import subprocess
from pathlib import Path

import yaml

from tests.harness import FAULTBOX, Project
from tests.support import need_program


class Workshop(Project):
    def __init__(self, parent, name="my chéckout"):
        need_program("git")
        super().__init__(parent / name)
        self.env = {"XDG_STATE_HOME": str(parent / "state")}
        self.leases = parent / "state" / "faultbox" / "leases"
        subprocess.run(["git", "init", "-q", self.folder], check=True)

    def faultbox(self, *args, **options):
        return super().faultbox(*args, env=self.env, **options)

    def capsule(self, command, signature=None, name="one", **keys):
        document = {
            "capsule_version": 1,
            "oracle": {"failure_signature": signature},
            "replay": {"command": command},
            **keys,
        }
        return self.write(f"capsules/{name}/capsule.yaml", yaml.safe_dump(document))

    def replay(self, capsule, *flags):
        return self.faultbox("capsule", "replay", capsule, *flags)

    def start(self, capsule, *flags):
        return subprocess.Popen(
            [*FAULTBOX, "capsule", "replay", capsule, *flags],
            cwd=self.folder,
            env={**os.environ, **self.env},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def lease_ids(self):
        return [path.name for path in self.leases.glob("*")]


def load(capsule):
    return yaml.safe_load(Path(capsule).read_text())


def last(capsule):
    return load(capsule)["replays"][-1]
