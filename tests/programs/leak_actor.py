"""Runs each line that it is sent as Python. Arguments: the port, and the host to bind."""

import ctypes
import os
import socket
import struct
import sys
import time


def family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def tcp(host, port):
    with socket.socket(family(host)) as client:
        client.connect_ex((host, port))


def fast_open(host, port):
    with socket.socket() as client:
        try:
            client.sendto(b"\n", socket.MSG_FASTOPEN, (host, port))
        except ConnectionRefusedError:
            return


def udp(host, port, data=b"x"):
    with socket.socket(family(host), socket.SOCK_DGRAM) as client:
        client.sendto(data, (host, port))


def connected(host, port):
    client = socket.socket(family(host), socket.SOCK_DGRAM)
    client.connect((host, port))
    return client


def query(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, 1, 1)


def sendmmsg(host, port, payloads):
    held = []

    def pointer(data):
        held.append(ctypes.create_string_buffer(data))
        return ctypes.addressof(held[-1])

    name = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(host))
    vectors = [pointer(struct.pack("QQ", pointer(data), len(data))) for data in payloads]
    headers = b"".join(struct.pack("4Q32x", pointer(name), 16, each, 1) for each in vectors)
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        sent = ctypes.CDLL(None).sendmmsg(client.fileno(), headers, len(payloads), 0)
    assert sent == len(payloads)


def touch(path, **options):
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, **options))


def refused(call, *args):
    try:
        call(*args)
    except OSError:
        return
    raise AssertionError("the call succeeded")


def wall(count):
    for _ in range(count):
        time.time()


PORT = int(sys.argv[1])
DATA = os.environ["FAULTBOX_DATA_DIR"]
OUT = os.environ.get("OUT")
early_device = os.open("/dev/urandom", os.O_RDONLY)
with socket.create_server((sys.argv[2] if sys.argv[2:] else "127.0.0.1", PORT)) as server:
    while True:
        with server.accept()[0] as peer:
            if line := peer.recv(4096).strip():
                exec(line)
                peer.sendall(b"done\n")
