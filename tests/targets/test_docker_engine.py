"""What the Engine API allows an engine to answer."""

import json
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest

from faultbox.model.errors import FaultboxError
from faultbox.model.sources import Container
from faultbox.targets.docker import engine
from faultbox.targets.docker.images import Images
from faultbox.targets.docker.leftovers import remove_container
from tests.images import base_image, docker


class Engine(BaseHTTPRequestHandler):
    """Has an image from an earlier build, and streams `server.chunks` for each build or pull."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.stream(chunk({"ApiVersion": "1.48", "Id": "sha256:stale"}) + END)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.stream(self.server.chunks)

    def stream(self, chunks):
        self.close_connection = True
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.wfile.write(head + chunks)


def chunk(message):
    text = json.dumps(message).encode() + b"\n"
    return b"%x\r\n%s\r\n" % (len(text), text)


END = b"0\r\n\r\n"


@pytest.fixture
def mock_engine(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "Dockerfile").write_text("FROM scratch\n")
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", "unix:///proc/self/cwd/engine")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    engine.client.cache_clear()
    with socketserver.UnixStreamServer("engine", Engine) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    engine.client.cache_clear()


def build():
    return Images(print).of(Container(build="app"))


def pull():
    return engine.pull("app:1")


@pytest.mark.parametrize("obtain", [build, pull])
@pytest.mark.parametrize(
    ("chunks", "said"),
    [
        (chunk({"errorDetail": {"message": "no space"}}) + END, "no space"),
        (chunk({"error": "no space"}) + END, "no space"),
        (chunk({"stream": "Step 1"}), "broke off"),
    ],
    ids=["errorDetail", "error", "cut"],
)
def test_a_failure_inside_a_streamed_answer(mock_engine, obtain, chunks, said):
    mock_engine.chunks = chunks
    with pytest.raises(FaultboxError, match=said):
        obtain()


@pytest.mark.filterwarnings("ignore:docker-credential")
def test_a_missing_credential_helper(mock_engine, tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "absent"}')
    with pytest.raises(FaultboxError, match="docker-credential-absent") as raised:
        build()
    assert "credsStore" in raised.value.suggestion


def test_two_runs_may_remove_one_container():
    container = docker("run", "-d", "--network=none", base_image(), "sleep", 100)

    def remove(_):
        remove_container(container)
        return engine.client().api.containers(all=True, filters={"id": container})

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(remove, range(3))) == [[], [], []]
