"""A service that draws entropy, answers one request, prints a file and dies."""

import json
import sys

from tests.support import free_port

_PROGRAM = """
import os, socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while not (client := server.accept()[0]).recv(99):
    pass
os.urandom(1)
os.write(2, open(sys.argv[2], "rb").read())
client.sendall(b"ok\\n")
os._exit(3)
"""


def short_lived(last_words, extra=""):
    port = free_port()
    args = json.dumps(["-S", "-c", _PROGRAM, str(port), str(last_words)])
    interface = f'interface("main", "tcp", {port})'
    return f'app = service("app", {json.dumps(sys.executable)}, {interface}, args={args}, {extra})'
