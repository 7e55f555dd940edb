"""The commands in examples/sharding, as its manifests give them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.image.test_kubernetes import CONTEXT, Cluster
from tests.support import ROOT
from tests.targets.server import members

EXAMPLE = ROOT / "examples" / "sharding"


def job(name):
    return list(yaml.safe_load_all((EXAMPLE / name).read_text()))[-1]["spec"]


def run_pod(spec, **variables):
    [container] = spec["template"]["spec"]["containers"]
    env = os.environ | {each["name"]: each["value"] for each in container["env"]} | variables
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    command = container["command"] + container["args"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_the_pods_run_every_leaf_and_merge(tmp_path):
    shards = job("shards-job.yaml")
    for index in range(shards["completions"]):
        run_pod(shards, SPEC=str(EXAMPLE), BUNDLES=str(tmp_path), JOB_COMPLETION_INDEX=str(index))
    run_pod(job("merge-job.yaml"), BUNDLES=str(tmp_path))
    held = members(tmp_path / "run.fb")
    tests = json.loads(held["trace.json"])["tests"]
    planned = json.loads(held["plan.json"])["tests"][0]["leaves"]
    assert [test["name"] for test in tests] == [leaf["name"] for leaf in planned]
    assert len(tests) == 6 and all(test["events"] and test["faults"][0]["hits"] for test in tests)


def test_an_api_server_accepts_the_jobs(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path, stack)
        files = [f"--filename={EXAMPLE / name}-job.yaml" for name in ("shards", "merge")]
        kubectl = [cluster.kubectl, f"--context={CONTEXT}", "--namespace=open"]
        subprocess.run(
            [*kubectl, "create", "--validate=strict", *files], env=cluster.env, check=True
        )
        made = cluster.ask("apis/batch/v1/namespaces/open/jobs/faultbox-shards")
    assert made["spec"]["completionMode"] == "Indexed"
