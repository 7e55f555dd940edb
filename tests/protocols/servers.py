"""Real servers, and a scripted one that misbehaves on demand."""

import asyncio
import http.server
import json
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

import uvloop

from faultbox.protocols import protocol
from faultbox.protocols.endpoint import Endpoint
from tests.support import free_port, need_program, wait_until

# Each protocol's simplest step, and a whole answer to it.
SAMPLES = {
    "http": ("get", {}, b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\na\xffb"),
    "postgres": (
        "query",
        {"sql": "SELECT v"},
        b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I"
        b"T\0\0\0\x1a\0\1v\0\0\0\0\0\0\0\0\0\0\x19\xff\xff\xff\xff\xff\xff\0\0"
        b"D\0\0\0\x0d\0\1\0\0\0\3a\xffbC\0\0\0\x0dSELECT 1\0Z\0\0\0\x05I",
    ),
    "redis": ("get", {"key": "k"}, b"$3\r\na\xffb\r\n"),
    "tcp": ("send", {"data": "hello"}, b"a\xffb\n"),
}
LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run}


def local(port, **env):
    return Endpoint("localhost", port, env)


def send(name, endpoint, step, **arguments):
    return uvloop.run(protocol(name).prepare(step, arguments).send(endpoint))


@contextmanager
def serving(server):
    server.daemon_threads = True
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield local(server.server_address[1])
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def scripted(script, host="127.0.0.1"):
    """Reads from each connection once, then hands it to `script`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                if self.request.recv(65536):
                    script(self.request)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    return serving(Server((host, 0), Handler))


def answering(data, host="127.0.0.1"):
    return scripted(lambda peer: peer.sendall(data), host)


def reset(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


class Mirror(http.server.BaseHTTPRequestHandler):
    """Answers with the request as JSON; /status/N sets the status."""

    def mirror(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        seen = {"method": self.command, "path": self.path, "body": body}
        answer = json.dumps(seen | {"headers": dict(self.headers)}).encode()
        self.send_response(int(self.path[8:11]) if self.path.startswith("/status/") else 200)
        self.send_header("content-length", str(len(answer)))
        self.send_header("x-twice", "a")
        self.send_header("X-Twice", "b")
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = mirror  # noqa: N815

    def log_message(self, *_):
        pass


def http_server(tls=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return serving(server)


@contextmanager
def redis_server(folder, *options):
    port = free_port()
    command = [need_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*command, "--save", "", *options], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: not asyncio.run(protocol("tcp").probe(local(port))), "redis")
            yield local(port)
        finally:
            process.kill()
