"""A wrapped service's shim is not ours, so it may say anything."""

import struct

import pytest

from faultbox.linux import syscalls, wire
from faultbox.model.errors import InjectionError
from tests.linux.scripted_shim import HELLO, SYNCED, ScriptedShim

CUT_REPORT = struct.pack("=IQIIHH", wire.REPORTS, 1, 2, 3, syscalls.numbers()["write"], 9) + b"/a"


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([(SYNCED[:8], False)], id="a short reply"),
        pytest.param([(wire.NUMBER.pack(wire.OPENED, 0), True)], id="another request's reply"),
        pytest.param([(SYNCED, True)], id="a reply with a descriptor"),
        pytest.param([(wire.NUMBER.pack(wire.STARTED, 1), True)], id="news with a descriptor"),
        pytest.param([(wire.TYPE.pack(wire.ASK), True)], id="a short question"),
        pytest.param([(HELLO, True), (HELLO, True)], id="a second hello"),
        pytest.param([(CUT_REPORT, False)], id="a report without its whole path"),
    ],
)
def test_nonsense_breaks_the_link_and_leaves_no_descriptor(script):
    script = [*script, (SYNCED, False)]
    with ScriptedShim(script) as link, pytest.raises(InjectionError, match="could not be followed"):
        link.sync()
