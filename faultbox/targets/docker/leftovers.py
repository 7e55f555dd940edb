"""Removes what belongs to runs that are over.

Every run has a keeper: a container in which a shim idles, and exits when the run hangs up. It
starts before all else and is removed last. So the engine itself knows which runs are alive, in
whatever container or PID namespace they are.
"""

import contextlib
import re
import shutil
import time
from http import HTTPStatus
from pathlib import Path

from faultbox.targets.docker.engine import Details, attempting, client

RUN_LABEL = "faultbox.run"
KEEPER_LABEL = "faultbox.keeper"
_RUN_ID = re.compile(r"[0-9a-f]{12}")
# A keeper that was created this many seconds ago, and never started, never will.
_ABANDONED_AFTER = 600
_REMOVAL_PATIENCE = 30


def name_of(run: str) -> str:
    """Of its network and its folder."""
    return f"faultbox-{run}"


def remove_container(container: str) -> None:
    """Returns once it is gone, even if someone else is the one who removes it."""
    from docker.errors import APIError, NotFound

    deadline = time.monotonic() + _REMOVAL_PATIENCE
    with attempting("remove a container"), contextlib.suppress(NotFound):
        while True:
            try:
                client().api.remove_container(container, v=True, force=True)
                return
            except APIError as error:
                if error.status_code != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                    raise
            time.sleep(0.05)


def remove_run(run: str, exchange: Path) -> None:
    api = client().api
    label = f"{RUN_LABEL}={run}"
    with attempting(f"remove the containers and the network labelled {label}"):
        containers = api.containers(all=True, filters={"label": label})
        keepers = [each for each in containers if KEEPER_LABEL in each["Labels"]]
        for container in containers:
            if container not in keepers:
                remove_container(container["Id"])
        shutil.rmtree(exchange / name_of(run), ignore_errors=True)
        try:
            for network in api.networks(filters={"label": label}):
                api.remove_network(network["Id"])
        finally:
            for keeper in keepers:
                remove_container(keeper["Id"])


def dead_runs() -> set[str]:
    api = client().api
    with attempting("look for what earlier runs left"):
        made = api.containers(all=True, filters={"label": RUN_LABEL})
        made += api.networks(filters={"label": RUN_LABEL})
        # Listed afterwards, so that a run that has only just begun is seen with its keeper.
        keepers = api.containers(all=True, filters={"label": KEEPER_LABEL})
    alive = {each["Labels"].get(RUN_LABEL) for each in keepers if _is_alive(each)}
    return set(filter(_RUN_ID.fullmatch, (each["Labels"][RUN_LABEL] for each in made))) - alive


def _is_alive(keeper: Details) -> bool:
    if keeper["State"] == "created":
        return bool(time.time() - keeper["Created"] < _ABANDONED_AFTER)
    return keeper["State"] in ("running", "paused")
