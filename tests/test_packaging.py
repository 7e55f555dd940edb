"""Faultbox as pip installs it: in a clean environment, with the source gone."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests.support import ROOT, free_port, need_program

SHIM = "faultbox/linux/faultbox-shim"
SPEC = """
web = service(
    "web",
    getenv("SERVICE_PYTHON"),
    interface("main", "http", {port}),
    args = ["-m", "http.server", "--bind", "127.0.0.1", "{port}"],
)

def status():
    return web.get(path = "/page.txt").status

def test_unreadable_page():
    assert_eq(status(), 200)
    assert_eq(fault(web, open = deny("EIO", path = "page.txt"), run = status), 404)
"""


def run(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    made = (".*", "__pycache__", "*.egg-info", "build", "dist", "venv", "faultbox-shim")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(*made))


def install_and_run_a_spec(requirement, source):
    folder = source.parent / "elsewhere"
    folder.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", "venv")
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    shutil.rmtree(source)
    (folder / "faultbox.star").write_text(SPEC.format(port=free_port()))
    (folder / "page.txt").write_text("hello")
    printed = run("venv/bin/faultbox", "test", cwd=folder, SERVICE_PYTHON=sys.executable)
    assert "--- PASS: test_unreadable_page" in printed
    assert "through seccomp" not in printed or os.geteuid() != 0


def test_from_a_wheel_built_from_the_sdist(source):
    run(sys.executable, "-m", "build", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(SHIM)]
    platform = sysconfig.get_platform().replace("-", "_")
    (wheel,) = source.glob(f"dist/faultbox-*-py3-none-{platform}.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.getinfo(SHIM).external_attr >> 16 & 0o111 == 0o111
        for path in (ROOT / "bpf").iterdir():
            assert archive.read(f"faultbox/linux/ebpf/bpf/{path.name}") == path.read_bytes()
    install_and_run_a_spec(wheel, source)


def test_from_a_git_url(source):
    git = need_program("git")
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run(git, *command, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    install_and_run_a_spec(f"git+{source.as_uri()}", source)


def test_a_missing_compiler_is_named_with_the_fix(tmp_path):
    command = (sys.executable, ROOT / "scripts" / "build_shim.py", "shim")
    printed = run(*command, cwd=tmp_path, status=1, CC="no-such-cc -m64")
    assert 'needs a C compiler, but "no-such-cc"' in printed
    assert "apt-get install gcc" in printed
    assert list(tmp_path.iterdir()) == []
