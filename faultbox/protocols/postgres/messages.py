"""The messages that the proxy makes up."""

import struct

from faultbox.model.protocol_rules import Error

HEADER = struct.Struct("!ci")
# The server ends the session after these.
_FATAL = ("08", "28", "25P03", "25P04", "3D000", "53300", "57P")


def message(kind: bytes, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body) + 4) + body


FLUSH = message(b"H")
# By the kind of message that they replace. They fail in any state, and have no other effect.
FAILING = {
    b"Q": message(b"Q", b"faultbox_injected_error\0"),
    b"E": message(b"E", b"faultbox_injected_error\0" + bytes(4)),
}
ROLLBACK = {
    b"Q": [message(b"Q", b"ROLLBACK\0")],
    b"E": [
        message(b"P", b"faultbox_rollback\0ROLLBACK\0" + bytes(2)),
        message(b"B", b"faultbox_rollback\0faultbox_rollback\0" + bytes(6)),
        message(b"E", b"faultbox_rollback\0" + bytes(4)),
        message(b"C", b"Sfaultbox_rollback\0"),
    ],
}


def is_fatal(error: Error) -> bool:
    return error.code.startswith(_FATAL) and error.code != "08P01"


def error_response(error: Error, severity: str) -> bytes:
    fields = {"S": severity, "V": severity, "C": error.code or "XX000"}
    fields["M"] = error.message or "injected fault"
    text = "".join(f"{name}{value}\0" for name, value in fields.items())
    return message(b"E", text.encode(errors="replace") + b"\0")
