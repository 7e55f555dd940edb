"""Which processes the eBPF programs take for a service's."""

import contextlib
import os
import subprocess
from unittest.mock import Mock

from faultbox.linux.ebpf.probe import Probe
from faultbox.linux.procfs import ProcFS
from faultbox.linux.watch import vdso
from faultbox.linux.watch.ebpf_feed import EbpfFeed
from tests.support import need_namespaces, need_root


def held_open():
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{name}"))
    return found


def test_an_ended_roots_namespace_is_not_free_for_a_stranger_until_the_watch_ends():
    need_root()
    need_namespaces()
    command = ["unshare", "--pid", "--fork", "sh", "-c", "echo; read line"]
    with contextlib.closing(Probe(vdso.MARK)) as probe, contextlib.closing(ProcFS.own()) as proc:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
            parent.stdout.readline()
            (root,) = proc.descendants(parent.pid)
            namespace = os.readlink(f"/proc/{root}/ns/pid")
            feed = EbpfFeed(proc, Mock(), probe, lambda: [root], adopt=True)
        assert held_open().count(namespace) == 1
        feed.close()
        assert namespace not in held_open()
