"""A service that uses real Redis clients. It is sent a function's name and its arguments."""

import json
import socket
import socketserver
import subprocess
import sys

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PORT, REDIS_PORT = map(int, sys.argv[1:])


def connect(protocol):
    """Its handshake has HELLO or AUTH, CLIENT SETINFO, CLIENT SETNAME and SELECT."""
    return redis.Redis(
        *("127.0.0.1", REDIS_PORT, 1, "sesame"),
        protocol=int(protocol),
        client_name="runner",
        decode_responses=True,
        retry=Retry(NoBackoff(), 0),
    )


def attempt(call):
    try:
        return call()
    except redis.RedisError as error:
        return f"{type(error).__name__}: {error}"


def command(protocol, *words):
    client = connect(protocol)
    # Outside `attempt`, so that a broken handshake is not taken for the command's error.
    client.connection_pool.release(client.connection_pool.get_connection())
    return attempt(lambda: client.execute_command(*words))


def increment(protocol, mode, *keys):
    client = connect(protocol)
    client.flushdb()
    pipeline = client.pipeline(transaction=mode == "multi")
    for key in keys:
        pipeline.incr(key)
    results = attempt(lambda: [str(each) for each in pipeline.execute(raise_on_error=False)])
    return [results, sorted(client.keys())]


def listen(protocol):
    client = connect(protocol)
    with client.pubsub() as listener, client.monitor() as monitor:
        listener.subscribe("a", "b")
        heard = [listener.get_message(timeout=10)["type"] for _ in "ab"]
        client.publish("a", "hello")
        heard.append(listener.get_message(timeout=10)["data"])
        heard.append(any(each["command"] == "PUBLISH a hello" for each in monitor.listen()))
        listener.unsubscribe()
        heard += [listener.get_message(timeout=10)["type"] for _ in "ab"]
        listener.connection.send_command("GET", "bad")
        return [*heard, attempt(listener.connection.read_response)]


def block(protocol):
    waiter = connect(protocol).connection_pool.get_connection()
    waiter.send_packed_command(waiter.pack_commands([("BLPOP", "jobs", 0), ("GET", "bad")]))
    connect(protocol).rpush("jobs", "one")
    return [waiter.read_response(), attempt(waiter.read_response)]


def half_close():
    with socket.create_connection(("127.0.0.1", REDIS_PORT)) as peer:
        peer.sendall(b"AUTH sesame\r\nCLIENT REPLY SKIP\r\nPING\r\nGET bad\r\nECHO end\r\n")
        peer.shutdown(socket.SHUT_WR)
        return peer.makefile().read().split()


def run(program, *options):
    words = [program, "-p", str(REDIS_PORT), "-a", "sesame", *options]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    return [done.returncode, done.stdout + done.stderr]


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if words := self.rfile.readline().decode().split():
            self.wfile.write(json.dumps(globals()[words[0]](*words[1:])).encode() + b"\n")


socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer(("127.0.0.1", PORT), Handler).serve_forever()
