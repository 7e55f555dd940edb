"""One proxied connection: two sockets, the protocol's conversation between them, and its rules."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial

from faultbox.model.protocol_rules import Blackhole, Drop, DropReply, Throttle
from faultbox.model.rules import Delay
from faultbox.model.services import TEST_DRIVER
from faultbox.protocols import codec
from faultbox.protocols.conversation import Conversation, Request, Verdict
from faultbox.protocols.tcp.codec import Turns
from faultbox.proxy.rules import ArmedPartition, ArmedProtocolRule, Route, Rulebook
from faultbox.proxy.side import Side

_UNTIL_DISARMED = Delay(10**17)
# A reset discards what the kernel has not sent, so it waits a little for a slow reader.
_FLUSH_POLL, _FLUSH_POLLS = 0.005, 200


class Relay:
    """A `Wire`. It may outlive a test, and is then handed the next one's rulebook."""

    def __init__(self, route: Route, book: Rulebook, on_close: Callable[["Relay"], None]) -> None:
        self.route = route
        self.armed = False
        self._book = book
        self._on_close = on_close
        self._client = Side(self._on_traffic, self._on_end, self._on_loss)
        self._server = Side(self._on_traffic, self._on_end, self._on_loss)
        self._client.peer, self._server.peer = self._server, self._client
        self.to_client, self.to_server = self._client.write, self._server.write
        converse = codec(route.interface.protocol).converse
        assert converse
        self._converse(converse(self))
        self._request_rules: list[ArmedProtocolRule] = []
        self._last_fired: ArmedProtocolRule | None = None
        self._waiting: (
            tuple[ArmedProtocolRule | None, asyncio.TimerHandle, Callable[[], None]] | None
        ) = None
        # Whether each rule on whole connections fired for this one.
        self._chosen: dict[ArmedProtocolRule, bool] = {}
        self._cuts_recorded: set[ArmedPartition] = set()
        self._stale = {self._client, self._server}
        self._linked = {self._client: -1, self._server: -1}
        self._is_gated = False
        self._at_gate = ""
        self._opaque = ""
        self._closed = False

    async def start(self, client: socket.socket, server: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for side, sock in ((self._server, server), (self._client, client)):
            await loop.create_connection(partial(_same, side), sock=sock)
        if self._closed:
            # It was aborted before it had both sockets to close.
            self.abort()
        self._client.hold("unconnected", False)
        self._server.hold("unconnected", False)

    def rules_changed(self, book: Rulebook) -> None:
        """An idle connection is left for its next bytes, so that it counts for no rule."""
        self._book = book
        self._stale = {self._client, self._server}
        self._pick_request_rules()
        for side in (self._client, self._server):
            if side.is_backed_up:
                self._on_traffic(side)
        if self._waiting and self._waiting[0] and self._waiting[0] not in book.rules:
            self._stop_waiting()

    def decide(self, request: Request) -> Verdict | None:
        self._last_fired = fired = self._book.decide(self.route, self._request_rules, request)
        if fired is None:
            return self._ask_gate(request) if self._is_gated else None
        action = fired.rule.action
        return _UNTIL_DISARMED if isinstance(action, Blackhole | Throttle) else action

    def may_match(self, data: bytes) -> bool:
        lowered = data.lower()
        for armed in self._request_rules:
            if armed.may_match(lowered):
                return True
        return self._is_gated

    def count_unmatched(self, count: int) -> None:
        for armed in self._request_rules:
            armed.missed += count

    def wait(self, delay: Delay, then: Callable[[], None]) -> None:
        self._client.hold("delay", True)
        # Timers round to the nearest millisecond, and a delay must not come out short.
        seconds = min(delay.nanoseconds / 1e9, 1e6) + 0.001
        timer = asyncio.get_running_loop().call_later(seconds, self._stop_waiting)
        self._waiting = (self._last_fired, timer, then)
        if self._last_fired is None and self._book.gate:
            self._book.gate.hold(self.route.interface.service, self._at_gate, self._stop_waiting)

    def reset(self) -> None:
        self._close(reset=True)

    def hang_up(self) -> None:
        self._close(reset=False)

    def abort(self) -> None:
        """At once, whatever is still to be sent."""
        self._close(reset=True, polls_left=0)

    def give_up(self, why: str) -> None:
        self._opaque = why
        self._converse(Turns(self))
        self._pick_request_rules()
        self._report_misses()

    def _ask_gate(self, request: Request) -> Delay | None:
        gate, (caller, interface) = self._book.gate, self.route
        if not (gate and gate.holds(caller) and gate.holds(interface.service)):
            return None
        about = (str(request[name]) for name in ("method", "command") if name in request)
        self._at_gate = " ".join([f"{interface.name} from {caller}", *about])
        return _UNTIL_DISARMED

    def _converse(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._client.deliver = conversation.from_client
        self._server.deliver = conversation.from_server

    def _on_traffic(self, side: Side) -> None:
        if side in self._stale:
            self._stale.discard(side)
            self._apply_rules(side)
        events = self._book.events
        if self._linked[side] != events.count:
            self._linked[side] = events.count
            events.link(*self._ends(side))

    def _ends(self, side: Side) -> tuple[str, str]:
        """Who sends what arrives on a side, and who receives it."""
        caller, callee = self.route.caller, self.route.interface.service
        return (caller, callee) if side is self._client else (callee, caller)

    def _apply_rules(self, side: Side) -> None:
        book, route = self._book, self.route
        self._pick_request_rules()
        if side is self._client:
            self._report_misses()
        on_connections = [armed for armed in book.rules_on(route) if armed.on_connections]
        for armed in on_connections:
            if armed not in self._chosen:
                self._chosen[armed] = bool(book.decide(route, [armed], {}))
        actions = [armed.rule.action for armed in on_connections if self._chosen[armed]]
        rates = [action.bytes_per_second for action in actions if isinstance(action, Throttle)]
        side.bytes_per_second = min(rates, default=0)
        cut = book.cut(*self._ends(side))
        if cut and cut not in self._cuts_recorded:
            self._cuts_recorded.add(cut)
            book.record_cut(route, cut, "stall")
        side.hold("fault", bool(cut) or Blackhole() in actions)

    def _pick_request_rules(self) -> None:
        rules = (armed for armed in self._book.rules_on(self.route) if not armed.on_connections)
        self._request_rules = [armed for armed in rules if not self._misses(armed)]
        # Steps wait at the gate before they are sent.
        self._is_gated = bool(self._book.gate) and self.route.caller != TEST_DRIVER
        self.armed = bool(self._request_rules) or self._is_gated

    def _misses(self, armed: ArmedProtocolRule) -> bool:
        blind = not armed.patterns and isinstance(armed.rule.action, Delay | Drop | DropReply)
        return bool(self._opaque) and not blind and not armed.on_connections

    def _report_misses(self) -> None:
        caller, interface = self.route
        for armed in filter(self._misses, self._book.rules_on(self.route)):
            doubt = f'{armed.rule} cannot apply to a connection from "{caller}" to {interface}'
            self._book.doubts[f"{doubt}: {self._opaque}"] = None

    def _stop_waiting(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting and not self._closed:
            waiting[1].cancel()
            waiting[2]()
            # What was resumed may have begun another wait.
            self._client.hold("delay", self._waiting is not None)

    def _on_end(self, side: Side) -> None:
        if side is self._client:
            self._conversation.client_ended()
        else:
            self._conversation.server_ended()
        if side.peer.has_ended and not self._closed:
            self.hang_up()
        elif not self._closed:
            side.peer.shut()

    def _on_loss(self, side: Side) -> None:
        if side is self._server and not side.has_ended:
            self._conversation.server_ended()
        self.reset()

    def _close(self, reset: bool, polls_left: int = _FLUSH_POLLS) -> None:
        if not self._closed:
            self._closed = True
            if self._waiting:
                self._waiting[1].cancel()
            for side in (self._client, self._server):
                side.hold("closed", True)
        if reset and polls_left and (self._client.is_sending or self._server.is_sending):
            asyncio.get_running_loop().call_later(_FLUSH_POLL, self._close, reset, polls_left - 1)
            return
        self._client.close(reset)
        self._server.close(reset)
        self._on_close(self)


def _same(side: Side) -> Side:
    return side
