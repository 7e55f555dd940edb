"""The tcp step: one line out, one line back."""

from functools import partial

from faultbox.model.arguments import Arguments
from faultbox.model.steps import StepResult
from faultbox.protocols.base import Call, Protocol, Step
from faultbox.protocols.connection import CLOSED_EARLY, ExchangeError, connect
from faultbox.protocols.endpoint import Endpoint


async def _exchange(line: bytes, endpoint: Endpoint) -> StepResult:
    answer = bytearray()
    async with connect(endpoint) as connection:
        connection.send(line)
        while data := await connection.receive():
            answer += data
            if b"\n" in data:
                break
    # Closing the connection ends a line too, but silence is not an empty line.
    if not answer:
        raise ExchangeError(CLOSED_EARLY)
    first_line = answer.partition(b"\n")[0]
    return StepResult(ok=True, body=first_line.decode(errors="replace").strip(), bare=True)


async def _greet(endpoint: Endpoint) -> StepResult:
    """No bytes are safe to send in an unknown protocol, so the handshake is the exchange."""
    async with connect(endpoint):
        return StepResult(ok=True)


def _build(arguments: Arguments) -> Call:
    data = arguments.required("data", str)
    line = data if data.endswith("\n") else f"{data}\n"
    return Call(partial(_exchange, line.encode()), data, {})


PROTOCOL = Protocol("tcp", {"send": Step(("data",), _build)}, greeting=_greet)
