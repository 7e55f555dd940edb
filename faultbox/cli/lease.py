"""faultbox lease"""

from collections.abc import Sequence


def list_leases() -> int:
    """List the leases that are kept, or that a replay is using.

    Example:
        faultbox lease list
    """
    from faultbox.capsule.leases.lease import all_leases
    from faultbox.report.table import print_table

    rows = []
    for lease in all_leases():
        record = lease.record
        state, kind = "kept" if record.kept else "running", record.image or "folder"
        rows.append((lease.id, record.slug, state, kind, record.created_at, record.checkout))
    print_table(("ID", "SLUG", "STATE", "PLACE", "CREATED", "CHECKOUT"), rows, "No leases.")
    return 0


def shell(lease: str, *, command: Sequence[str] = ()) -> int:
    """Open a shell in a kept lease, and exit with its status.

    Args:
        lease: Its id or its slug.
        command: Run this instead of a shell.

    Example:
        faultbox lease shell teal-heron
    """
    import signal

    from faultbox.capsule.leases.lease import Lease

    found = Lease.find(lease)
    found.lock()
    # Ctrl-C is for the shell.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return found.place.shell(command)
    finally:
        found.release()
        signal.signal(signal.SIGINT, before)


def stop(lease: str, *others: str) -> int:
    """Remove kept leases, with their files and containers.

    Args:
        lease: Its id or its slug.
        others: More of them.

    Example:
        faultbox lease stop teal-heron
    """
    from faultbox.capsule.leases.lease import Lease
    from faultbox.report.terminal import say

    for found in {each.id: each for each in map(Lease.find, (lease, *others))}.values():
        found.lock()
        found.record.kept = False
        found.release()
        say(f"Removed lease {found.id}")
    return 0
