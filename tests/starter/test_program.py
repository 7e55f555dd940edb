"""init PROGRAM, and that what it writes runs."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultbox.spec import load_spec
from faultbox.starter.draft import Draft, Port
from faultbox.starter.spec_text import spec_text
from tests.support import free_port, need_program

ECHO = """\
import socketserver, sys

class Line(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.readline())

class Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(self.request[0], self.client_address)

kinds = {"tcp": (socketserver.TCPServer, Line), "udp": (socketserver.UDPServer, Datagram)}
server, handler = kinds[sys.argv[1]]
server(("127.0.0.1", int(sys.argv[2])), handler).serve_forever()
"""


def check_passes_with_a_fault(project, *spec):
    done = project.faultbox("test", *spec, "--format=json", "--require-faults").expect(0)
    calls = done.events("syscall", done.trace["tests"][-1]["name"])
    assert any(call["decision"].startswith("deny") for call in calls)


def test_a_python_server(project):
    project.faultbox("init", sys.executable, "--", "-m", "http.server", free_port()).expect(0)
    check_passes_with_a_fault(project)


def test_redis(project):
    need_program("redis-server")
    project.faultbox("init", "--", "redis-server", "--port", free_port(), "--save", "").expect(0)
    assert '"redis"' in (project.folder / "faultbox.star").read_text()
    check_passes_with_a_fault(project)


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_a_script_and_a_spec_in_another_folder(project, protocol):
    project.write("my écho", f"#!{sys.executable}\n{ECHO}").chmod(0o755)
    flags = ["--protocol", protocol, "--output", "specs/echo.star"]
    project.faultbox("init", *flags, "./my écho", "--", protocol, free_port()).expect(0)
    check_passes_with_a_fault(project, "specs/echo.star")


def test_a_file_is_never_overwritten(project):
    spec = project.write("faultbox.star", "mine")
    assert "never overwrites" in project.faultbox("init", "sh").expect(1).stderr
    assert spec.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a program"),
        (["./absent"], "not a program"),
        (["sh", "--port", "70000"], "not a port"),
        (["sh", "--name", "a b"], 'Try "a-b"'),
        (["--from-compose"], "no Compose file"),
        (["--from-compose", "--port", "80"], "Leave out"),
    ],
)
def test_a_mistake_writes_nothing(project, words, message):
    assert message in project.faultbox("init", *words).expect(1).stderr
    assert not list(project.folder.iterdir())


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('"\\{\n\r')))
def test_any_text_stays_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("spec") / "faultbox.star"
    draft = Draft("load", {"binary": "sh", "args": [text]}, [Port(8080, "http")])
    path.write_text(spec_text([draft], [text]))
    (service,) = load_spec(path).suite.services.values()
    assert list(service.args) == [text]
