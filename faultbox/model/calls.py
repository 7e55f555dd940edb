"""A syscall in progress, and the table that lets a carrier answer most of them by itself."""

import msgspec

from faultbox.model.addresses import Address


class Call(msgspec.Struct, gc=False):
    syscall: str
    thread: int
    # One path for most calls (empty when there is no file), two for a rename or a copy.
    paths: tuple[bytes, ...]
    # The rest is filled in only when an armed rule needs it.
    peer: Address | None = None
    local: Address | None = None
    # How many bytes a write that could be cut short is offering.
    size: int = 0


class TableEntry(msgspec.Struct, frozen=True):
    """The first entry that covers a call decides it."""

    syscall: str
    # Names the rule in reports.
    tag: int
    glob: bytes | None
    spares_system: bool
    # The errno to answer, 0 to let the call through, or None to ask the engine.
    error: int | None
    needs_descriptor: bool = False
    only_udp: bool = False
    # Serves leak detection, not a rule.
    watches: bool = False
