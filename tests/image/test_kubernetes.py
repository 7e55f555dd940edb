"""faultbox-pod against a real API server on loopback, with Docker standing in for the node."""

import contextlib
import json
import os
import secrets
import signal
import ssl
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Run
from tests.image.containers import faultbox_image, shared_cache
from tests.images import docker, services_image
from tests.support import ROOT, free_port, need_program, wait_until
from tests.tools import need_tool

FOLDER = ROOT / "image" / "kubernetes"
CONTEXT = 'it\'s a "test" $(context)'
ROOT_AND_PRIVILEGED = {"privileged": True, "runAsUser": 0, "runAsGroup": 0, "runAsNonRoot": False}
# Some engines cannot grant --privileged.
PRIVILEGES = ["--cap-add=SYS_ADMIN", "--cap-add=SYS_PTRACE", "--cap-add=NET_ADMIN"]
PRIVILEGES += ["--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"]
# Only exec needs a kubelet, so every other request goes to the API server.
KUBECTL = """#!/bin/sh
[ "$3" = exec ] || exec "$REAL_KUBECTL" "$@"
shift 3
input=
[ "$1" != --stdin ] || { input=-i; shift; }
name=$2-${1#--container=}
shift 3
# A stream that ends early, and reports success.
case $3 in *"${CUT_SHORT:-nothing is cut}"*) docker exec "$name" "$@" | head -c 100; exit 0 ;; esac
exec docker exec $input "$name" "$@"
"""
SPEC = """
    # load_file("secret.txt")
    load(
        "../lib/it's here.star",  # beside the spec's folder
        "ERRNO",
    )
    db = service("db", interface("main", "redis", 6379), attach = True)

    def test_refused():
        def scenario():
            db.set(key = "first", value = "1")
            assert_true(db.set(key = "second", value = "2").error.startswith("MISCONF"))
        fault(db, write = deny(ERRNO, path = "*.aof"), run = scenario)

    def test_wrong():
        assert_eq(db.get(key = "absent").data, {"value": "there"})

    def test_endless():
        db.set(key = "started", value = "yes")
        sleep("25s")

    def test_brief():
        db.set(key = "started", value = "yes")
        sleep("1s")
"""


class Cluster:
    def __init__(self, folder, stack):
        self.kubectl = need_tool("kubectl", "kubernetes-client=1.34")
        etcd = need_tool("etcd", "etcd")
        apiserver = need_tool("kube-apiserver", "kubernetes-server=1.34")
        self.folder, self.token = folder, secrets.token_hex()
        store, peers, self.url = (
            f"{s}://127.0.0.1:{free_port()}" for s in ("http", "http", "https")
        )
        key, authority = folder / "accounts.key", folder / "apiserver.crt"
        subprocess.run([need_program("openssl"), "genrsa", "-out", key], check=True)
        (folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        self._start(stack, etcd, data_dir=folder / "data", listen_client_urls=store,
                    advertise_client_urls=store, listen_peer_urls=peers,
                    initial_advertise_peer_urls=peers,
                    initial_cluster=f"default={peers}")  # fmt: skip
        self._start(stack, apiserver, etcd_servers=store, cert_dir=folder,
                    bind_address="127.0.0.1", secure_port=self.url.rpartition(":")[2],
                    advertise_address="127.0.0.1", endpoint_reconciler_type="none",
                    token_auth_file=folder / "tokens", authorization_mode="RBAC",
                    allow_privileged="true", disable_admission_plugins="ServiceAccount",
                    service_cluster_ip_range="192.0.2.0/24", service_account_issuer=self.url,
                    service_account_key_file=key, service_account_signing_key_file=key)  # fmt: skip
        self.authority = authority
        wait_until(self._ready, f"the API server, whose log is in {folder}", timeout=90)
        server = {"server": self.url, "certificate-authority": str(authority)}
        config = {
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": self.token}}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": "c", "user": "u"}}],
        }
        (folder / "config").write_text(json.dumps(config))
        (folder / "bin").mkdir()
        (folder / "bin" / "kubectl").write_text(KUBECTL)
        (folder / "bin" / "kubectl").chmod(0o755)
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "config"),
            "REAL_KUBECTL": self.kubectl,
            **{name: value for name, value in os.environ.items() if name.startswith("DOCKER_")},
        }
        for name, level in ("open", "privileged"), ("guarded", "baseline"):
            labels = {"pod-security.kubernetes.io/enforce": level}
            self.ask("api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def _start(self, stack, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{os.path.basename(program)}.log").open("w") as log:
            process = subprocess.Popen([program, *words], stdout=log, stderr=log, env={})
        stack.callback(process.wait)
        stack.callback(process.kill)

    def _ready(self):
        with contextlib.suppress(OSError):
            return self.ask("api/v1/namespaces/default")

    def ask(self, path, body=None, method=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        trust = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.authority)
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        with opener.open(request, timeout=30) as answer:
            return json.load(answer)


class Pod:
    """A pod in the API server. No node runs it, so the tests report its status."""

    def __init__(self, cluster, project):
        self.cluster, self.project = cluster, project
        self.name, self.namespace = f"faultbox-test-{secrets.token_hex(4)}", "open"
        self.made = []

    @property
    def path(self):
        return f"api/v1/namespaces/{self.namespace}/pods/{self.name}"

    def create(self, *names, phase="Running"):
        spec = {
            "securityContext": {"runAsNonRoot": True, "runAsUser": 65532},
            "containers": [{"name": name, "image": "redis.invalid/redis"} for name in names],
        }
        pod = {"metadata": {"name": self.name}, "spec": spec}
        self.cluster.ask(self.path.rpartition("/")[0], pod)
        self.report(phase=phase)

    def create_node_pod(self):
        def kubectl(*args, **options):
            command = [self.cluster.kubectl, f"--context={CONTEXT}", "--namespace=open", *args]
            return subprocess.check_output(command, env=self.cluster.env, **options)

        rename = json.dumps({"metadata": {"name": self.name}})
        manifest = kubectl(
            "patch", "--local", "-f", FOLDER / "node-pod.yaml", "-oyaml", "-p", rename
        )
        kubectl("create", "--validate=strict", "-f", "-", input=manifest)
        return self.cluster.ask(self.path)["spec"]

    def report(self, **status):
        self.cluster.ask(f"{self.path}/status", {"status": status}, "PATCH")

    def report_state(self, container, state, kind="ephemeralContainerStatuses"):
        self.report(**{kind: [{"name": container["name"], "state": state}]})

    def debug_containers(self):
        return self.cluster.ask(self.path)["spec"].get("ephemeralContainers", [])

    def start(self, name, *options):
        self.made.append(f"{self.name}-{name}")
        docker("run", "-d", "--label=faultbox.test=pod", "--name", self.made[-1], *options)

    def start_redis(self):
        self.start("db", "--network=none", "--user=65532", "--cap-drop=ALL", "--read-only",
                   "--tmpfs=/tmp", "--workdir=/tmp", services_image(),
                   "redis-server", "--appendonly", "yes")  # fmt: skip
        wait_until(lambda: "Ready to accept" in docker("logs", self.made[0]), "Redis")

    def redis(self, *command):
        return docker("exec", self.made[0], "redis-cli", *command)

    def run_container(self, container, kind="ephemeralContainerStatuses", share_pids=True):
        target = f"container:{self.name}-{container.get('targetContainerName', 'db')}"
        shared = [f"--pid={target}"] if share_pids else []
        # A node pod has a network of its own.
        shared += [f"--network={target if 'targetContainerName' in container else 'none'}"]
        program, *args = container["command"]
        self.start(container["name"], *shared, *PRIVILEGES, f"--entrypoint={program}",
                   shared_cache(), faultbox_image(), *args)  # fmt: skip
        self.report_state(container, {"running": {"startedAt": "2025-01-01T00:00:00Z"}}, kind)

    def await_end(self):
        return docker("wait", self.made[-1], timeout=40)

    def script(self, *args, kubelet=None, meanwhile=None, **env):
        """`kubelet` is given the container that the script adds, and `meanwhile` the script."""
        command = [FOLDER / "faultbox-pod", "--context", CONTEXT, "-n", self.namespace]
        command += ["--image=faultbox.invalid/faultbox:1", self.name, "my specs/café.star", *args]
        ended = threading.Event()

        def watch():
            if kubelet:
                added = wait_until(lambda: self.debug_containers() or ended.is_set(), "debug")
                if added is not True:
                    kubelet(added[-1])
            if meanwhile:
                meanwhile(process)

        with (
            subprocess.Popen(command, cwd=self.project.folder, env={**self.cluster.env, **env},
                             stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
                             start_new_session=True) as process,
            ThreadPoolExecutor() as pool,
        ):  # fmt: skip
            watching = pool.submit(watch)
            try:
                stdout, stderr = process.communicate(timeout=120)
            finally:
                ended.set()
                process.kill()
            assert watching.exception() is None, stderr
        return Run(process.returncode, stdout, stderr)

    def signal_in_the_test(self, number):
        def send(process):
            wait_until(lambda: self.redis("get", "started") == "yes", "the test", timeout=60)
            os.killpg(process.pid, number)

        return send


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture
def pod(cluster, project):
    project.write("my specs/café.star", SPEC)
    project.write("my specs/secret.txt", "stays here")
    project.write("lib/errno.json", '"ENOSPC"')
    project.write("lib/it's here.star", "\ufeffERRNO = load_json('errno.json')\r\n")
    made = Pod(cluster, project)
    yield made
    if made.made:
        docker("rm", "--force", "--volumes", *reversed(made.made))


@pytest.fixture
def redis_pod(pod):
    faultbox_image()
    pod.create("db")
    pod.start_redis()
    return pod


def refused(run, *words):
    run.expect(1)
    assert all(word in run.stderr for word in words), run.stderr


def bundled_tests(project, folder="."):
    (bundle,) = (project.folder / folder).glob("*.fb")
    return project.faultbox("inspect", bundle, "trace.json").expect(0)


def test_the_request_makes_a_root_container_beside_a_non_root_target(pod):
    pod.create("app", "db")
    run = pod.script("--target", "db", "--start-timeout", "1")
    (added,) = pod.debug_containers()
    assert added["targetContainerName"] == "db"
    assert added["image"] == "faultbox.invalid/faultbox:1"
    assert added["securityContext"] == ROOT_AND_PRIVILEGED
    refused(run, "did not start within 1 s", "--start-timeout")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], ["several containers: app db", "--target"]),
        (["--target", "a 'b' $(c)"], ["no container \"a 'b' $(c)\"", "one of: app db"]),
        (["-n", "guarded"], ["there is no pod", "--namespace"]),
        (["--timeout", "1h"], ["whole number of seconds"]),
        (["--seed", "1"], ["not an option", "after --"]),
        (["--file", "absent"], ["does not exist"]),
        (["--", "--bundle", "/tmp/a.fb"], ["would stay in the container"]),
        (["--", "--output=../a.json"], ["would stay in the container"]),
    ],
)
def test_a_mistake_leaves_the_pod_alone(pod, args, words):
    pod.create("app", "db")
    refused(pod.script(*args), *words)
    assert not pod.debug_containers()


def test_a_pod_that_is_not_running(pod):
    pod.create("db", phase="Pending")
    refused(pod.script(), "is Pending", "kubectl describe")


def test_admission_refuses(pod):
    pod.namespace = "guarded"
    pod.create("db")
    refused(pod.script(), "violates PodSecurity", "enforce=privileged")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"waiting": {"reason": "ErrImagePull", "message": "gone"}}, ["gone", "imagePullSecrets"]),
        ({"terminated": {"exitCode": 128, "message": "no sh"}}, ["has ended", "no sh"]),
    ],
)
def test_the_container_cannot_start(pod, state, words):
    pod.create("db")
    refused(pod.script(kubelet=lambda added: pod.report_state(added, state)), *words)


def test_a_pass_and_its_files_come_back(redis_pod, project):
    pod, name = redis_pod, 'it\'s $(a) "trace".json'
    flags = ["--test", "refused", "--require-faults", "--format", "json", "--output", name]
    run = pod.script("--results", "my results", "--", *flags, kubelet=pod.run_container).expect(0)
    assert "deny(ENOSPC)" in {each.get("decision") for each in run.events("syscall")}
    assert bundled_tests(project, "my results").test()["result"] == "pass"
    assert json.loads((project.folder / "my results" / name).read_text()) == run.trace
    assert pod.await_end() == "0"
    wait_until(lambda: pod.redis("set", "after", "1") == "OK", "Redis to take writes")


def test_a_failure_comes_back_from_the_node_pod(pod, project):
    spec = pod.create_node_pod()
    (container,) = spec["containers"]
    assert spec["hostPID"] and container["securityContext"] == ROOT_AND_PRIVILEGED
    pod.start_redis()
    # Redis's PID namespace stands in for the node's.
    pod.run_container(container, "containerStatuses")
    pod.script("--", "--test", "wrong").expect(2)
    assert bundled_tests(project).test()["result"] == "fail"
    assert not pod.debug_containers()
    assert not docker("exec", pod.made[-1], "find", "/tmp", "-name", "*.star")


def test_ctrl_c_ends_the_run_and_brings_the_bundle(redis_pod, project):
    pod, interrupt = redis_pod, redis_pod.signal_in_the_test(signal.SIGINT)
    pod.script("--", "--test", "endless", kubelet=pod.run_container, meanwhile=interrupt).expect(3)
    assert bundled_tests(project).test()["reason"] == "interrupted"
    assert pod.await_end() == "0"


def test_the_container_ends_after_the_script_is_killed(redis_pod):
    pod, kill = redis_pod, redis_pod.signal_in_the_test(signal.SIGKILL)
    run = pod.script("--linger=5", "--", "--test=brief", kubelet=pod.run_container, meanwhile=kill)
    assert run.code == -signal.SIGKILL
    assert pod.await_end() == "0"
    assert pod.redis("ping") == "PONG"


def test_a_run_is_bounded(redis_pod):
    run = redis_pod.script("--timeout=1", "--", "--test=endless", kubelet=redis_pod.run_container)
    refused(run, "interrupted after 1 s", "--timeout")


def test_a_cut_download_is_no_pass_and_loses_nothing(redis_pod, project):
    pod = redis_pod
    project.write("extra/computed.txt", "")
    args = ["--file", "extra", "--", "--dry-run"]
    run = pod.script(*args, kubelet=pod.run_container, CUT_SHORT='cat "$1/back.tar"')
    refused(run, "did not arrive whole", "kubectl cp")
    kept = set(docker("exec", pod.made[-1], "find", "/tmp", "-printf", "%f\n").splitlines())
    assert {"back.tar", "computed.txt", "errno.json"} <= kept and "secret.txt" not in kept


def test_a_runtime_that_ignores_the_target(redis_pod):
    run = redis_pod.script(kubelet=lambda added: redis_pod.run_container(added, share_pids=False))
    refused(run, "PID namespace is not shared", "shareProcessNamespace")
    assert redis_pod.await_end() == "0"
