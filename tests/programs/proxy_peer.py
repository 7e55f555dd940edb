"""proxy_peer.py PORT UDP_PORT [HOST]: a line server that also calls others, as its lines say.

It echoes datagrams, and answers `count` with how many lines and datagrams came.
"""

import errno
import socket
import socketserver
import sys
import threading
import time

PORT = int(sys.argv[1])
HOST = sys.argv[3] if len(sys.argv) > 3 else "127.0.0.1"
kept = {}
seen = []


def dial(address):
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    connection.settimeout(5)
    connection.connect((host, int(port)))
    return connection


def hear(connection, seconds):
    connection.settimeout(float(seconds))
    return connection.recv(1 << 16).decode().strip() or "closed"


def obey(word, *args):
    if word == "call":
        with dial(args[0]) as connection:
            connection.sendall(b"echo hi\n")
            return hear(connection, 5)
    if word == "open":
        kept["connection"] = dial(args[0])
        return "ok"
    if word == "say":
        kept["connection"].sendall(b"echo hi\n")
        return hear(kept["connection"], args[0])
    if word == "listen":
        return hear(kept["connection"], args[0])
    if word == "half":
        with dial(args[0]) as connection:
            connection.sendall(b"echo last words")
            connection.shutdown(socket.SHUT_WR)
            return hear(connection, 5)
    if word == "fetch":
        with dial(args[0]) as connection:
            began = time.monotonic()
            connection.sendall(f"bytes {args[1]}\n".encode())
            return f"{len(connection.makefile().readline()) - 1} {time.monotonic() - began}"
    if word == "datagram":
        host, _, port = args[0].rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as sender:
            peer = (host.strip("[]") or "127.0.0.1", int(port))
            if args[1] == "connected":
                sender.connect(peer)
                sender.send(b"hi")
            else:
                sender.sendto(b"hi", peer)
            return hear(sender, args[2])
    if word == "count":
        return str(len(seen))
    seen.append(word)
    return "x" * int(args[0]) if word == "bytes" else " ".join(args)


class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            try:
                answer = obey(*line.decode().split())
            except TimeoutError:
                answer = "silence"
            except OSError as error:
                answer = errno.errorcode[error.errno]
            self.wfile.write(answer.encode() + b"\n")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, request, client_address):
        pass


class Server6(Server):
    address_family = socket.AF_INET6


def echo_datagrams(listener):
    while True:
        data, sender = listener.recvfrom(1 << 16)
        if data:
            seen.append(data)
            listener.sendto(data, sender)


datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", int(sys.argv[2])))
threading.Thread(target=echo_datagrams, args=[datagrams], daemon=True).start()
if HOST == "127.0.0.1":
    threading.Thread(target=Server6(("::1", PORT), Lines).serve_forever, daemon=True).start()
Server((HOST, PORT), Lines).serve_forever()
