"""Connections that an attached service opened before we came, which no proxy sees."""

import contextlib
import socket

from faultbox.linux import inspection
from faultbox.linux.process_tree import ProcessTree
from faultbox.linux.procfs import GONE
from faultbox.linux.socket_table import ESTABLISHED, sockets_of
from faultbox.model.addresses import AddressBook
from faultbox.model.services import Interface


def count_direct(tree: ProcessTree, addresses: AddressBook, to: Interface, end_them: bool) -> int:
    """How many are left."""
    proc = tree.proc
    with contextlib.suppress(*GONE):
        found = sockets_of(proc, tree.root, "tcp")
        direct = {
            each.inode
            for each in found
            if each.state == ESTABLISHED and addresses.interface_at(each.remote) == to
        }
        held = {
            inode: (pid, fd)
            for pid in (tree.processes() if direct else ())
            for fd, inode in proc.sockets(pid)
            if inode in direct
        }
        return sum(not (end_them and _end(tree, *holder)) for holder in held.values())
    return 0


def _end(tree: ProcessTree, pid: int, fd: int) -> bool:
    """To the service it looks as if the server had closed the connection."""
    try:
        if (copy := inspection.borrow(tree.proc, pid, fd)) is not None:
            with socket.socket(fileno=copy) as connection:
                connection.shutdown(socket.SHUT_RDWR)
    except PermissionError:
        return False
    except OSError:
        pass  # It has just been closed.
    return True
