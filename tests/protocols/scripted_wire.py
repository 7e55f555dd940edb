"""A connection without sockets, for the codec of any protocol."""

from itertools import cycle


class ScriptedWire:
    """Does what the relay does, and ends each delay at once."""

    def __init__(self, codec, armed, verdicts):
        self.armed, self._verdicts = armed, cycle(verdicts)
        self.server, self.client, self.asked = bytearray(), bytearray(), []
        self.ending = self.why = self._then = None
        self._talk = codec.converse(self)

    def may_match(self, data):
        return True

    def decide(self, request):
        assert self.armed
        self.asked.append(request)
        return next(self._verdicts)

    def to_server(self, data):
        self.server += b"" if self.ending else data

    def to_client(self, data):
        self.client += b"" if self.ending else data

    def wait(self, delay, then):
        assert not self._then
        self._then = then

    def reset(self):
        self.ending = self.ending or "reset"

    def hang_up(self):
        self.ending = self.ending or "closed"

    def give_up(self, why):
        assert why
        self.why = why

    def play(self, turns, size, arming_turn=None):
        talk = self._talk
        sides = [(talk.from_client, self.to_server), (talk.from_server, self.to_client)]
        for number, data in enumerate(turns):
            self.armed |= number == arming_turn
            follow, forward = sides[number % 2]
            for at in range(0, len(data), size):
                if not self.ending:
                    (forward if self.why else follow)(data[at : at + size])
                while self._then and not self.ending:
                    then, self._then = self._then, None
                    then()
        for ended in (talk.client_ended, talk.server_ended):
            if not self.ending and not self.why:
                ended()
        return self
