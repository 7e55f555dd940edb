"""What every protocol must do."""

import asyncio
import socket
import threading
from dataclasses import replace

import pytest

from faultbox.model.errors import SpecError
from faultbox.protocols import PROTOCOLS, protocol
from faultbox.protocols.connection import CLOSED_EARLY
from tests.protocols.servers import LOOPS, SAMPLES, answering, local, reset, scripted
from tests.support import free_port

pytestmark = pytest.mark.parametrize("name", PROTOCOLS)


@pytest.fixture(params=LOOPS)
def run(request):
    return LOOPS[request.param]


def request_for(name, **extra):
    step, arguments, _ = SAMPLES[name]
    return protocol(name).prepare(step, arguments | extra)


def test_an_answer_in_single_bytes_is_whole_and_binary_is_replaced(name, run):
    def dribble(peer):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in SAMPLES[name][2]:
            peer.send(bytes([byte]))
        # Closing with a second request unread would discard what has yet to leave.
        while peer.recv(65536):
            pass

    with scripted(dribble) as endpoint:
        result = run(request_for(name).send(endpoint))
    assert (result.ok, result.error) == (True, "")
    assert "a\ufffdb" in result.body


def test_a_refused_connection_is_a_result(name, run):
    result = run(request_for(name).send(local(free_port())))
    assert (result.ok, result.status, result.bare) == (False, 0, False)
    assert result.error == "connection refused"
    assert run(protocol(name).probe(local(free_port()))) == "connection refused"


@pytest.mark.parametrize(
    ("script", "error"), [(reset, "connection reset by peer"), (lambda peer: None, CLOSED_EARLY)]
)
def test_a_lost_connection_is_a_result(name, run, script, error):
    with scripted(script) as endpoint:
        result = run(request_for(name).send(endpoint))
    assert (result.ok, result.error) == (False, error)


def test_silence_times_out(name, run):
    with scripted(lambda peer: peer.recv(1)) as endpoint:
        result = run(request_for(name, timeout="30ms").send(endpoint))
    assert (result.ok, result.error) == (False, "timeout: no answer within 30ms")
    assert result.duration_ms > 0


def test_an_endless_answer_is_cut_off(name, run):
    def flood(peer):
        starts = {"http": b"HTTP/1.1 200 OK\r\n\r\n", "redis": b"$99999999\r\n"}
        starts["postgres"] = b"R\x7f\0\0\0"
        peer.sendall(starts.get(name, b""))
        while True:
            peer.sendall(b"x" * 65536)

    with scripted(flood) as endpoint:
        assert run(request_for(name).send(endpoint)).error == "the answer is larger than 16 MB"


def test_cancelling_closes_the_socket(name, run):
    asked, closed = threading.Event(), threading.Event()

    def wait_for_close(peer):
        asked.set()
        peer.recv(1)
        closed.set()

    async def cancel(endpoint):
        task = asyncio.create_task(request_for(name, timeout="1h").send(endpoint))
        assert await asyncio.to_thread(asked.wait, 20)
        task.cancel()
        assert await asyncio.to_thread(closed.wait, 20)
        return task.cancelled()

    with scripted(wait_for_close) as endpoint:
        assert run(cancel(endpoint))


def test_sockets_come_from_the_endpoint_and_localhost_tries_both_families(name, run):
    families = []

    def new_socket(family, kind):
        families.append(family)
        return socket.socket(family, kind)

    run(request_for(name).send(replace(local(free_port()), new_socket=new_socket)))
    assert families == [socket.AF_INET, socket.AF_INET6]


def test_a_socket_that_connects_to_itself_is_not_a_service(name, run):
    port = free_port()

    def from_the_same_port(family, kind):
        sock = socket.socket(family, kind)
        if family == socket.AF_INET:
            sock.bind(("127.0.0.1", port))
        return sock

    endpoint = replace(local(port), new_socket=from_the_same_port)
    assert run(protocol(name).probe(endpoint)) == "connection refused"
    with socket.socket() as service:
        service.bind(("127.0.0.1", port))


def test_a_server_that_answers_is_ready(name, run):
    with answering(SAMPLES[name][2]) as endpoint:
        assert run(protocol(name).probe(endpoint)) == ""


def test_the_event_names_the_step(name):
    fields = request_for(name).fields
    assert fields["method"] == SAMPLES[name][0]
    assert fields["summary"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"timeot": "1s"}, 'Did you mean "timeout"'),
        ({"timeout": 5}, "a duration is a string"),
        ({"timeout": "0s"}, "more than zero"),
    ],
)
def test_bad_arguments_are_refused_before_sending(name, extra, message):
    with pytest.raises(SpecError, match=message):
        request_for(name, **extra)


def test_a_misspelt_step_or_protocol_gets_the_nearest_name(name):
    step = SAMPLES[name][0]
    with pytest.raises(SpecError, match=f'Did you mean "{step}"'):
        protocol(name).prepare(step + "x", {})
    with pytest.raises(SpecError, match=f'Did you mean "{name}"'):
        protocol(name + "x")
