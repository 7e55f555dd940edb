"""Picks, once for a run, the best way of watching that this machine allows."""

import os
from functools import cached_property

from faultbox.linux.ebpf.bytecode import UnavailableError
from faultbox.linux.ebpf.probe import Probe
from faultbox.linux.process_tree import ProcessTree
from faultbox.linux.procfs import ProcFS
from faultbox.linux.watch import vdso
from faultbox.linux.watch.ebpf_feed import EbpfFeed
from faultbox.linux.watch.feed import Feed
from faultbox.linux.watch.running import RunningWatch
from faultbox.linux.watch.seccomp_feed import SeccompFeed
from faultbox.linux.watch.watch import VdsoMethod, Watch
from faultbox.model.errors import UsageError
from faultbox.model.observations import Witness


class Watching:
    def __init__(self, declared: bool = False) -> None:
        """Only a `declared` contract lets us patch a process that is not ours."""
        self._declared = declared
        # Why the better method is not in use; empty when it is.
        self.no_ebpf = _override("FAULTBOX_WATCH", "seccomp")
        self.no_patch = _override("FAULTBOX_VDSO", "hide")
        # For each attached service, whether its vDSO was patched in every test.
        self.attached: dict[str, bool] = {}
        self._probe: Probe | None = None
        try:
            self._probe = None if self.no_ebpf else Probe(vdso.MARK)
        except UnavailableError as error:
            self.no_ebpf = str(error)
        try:
            if not self.no_patch:
                vdso.layout()
        except vdso.UnpatchableError as error:
            self.no_patch = str(error)

    @cached_property
    def vdso_method(self) -> VdsoMethod:
        return "hidden" if self.no_patch else "patched"

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def launched(
        self, proc: ProcFS, shim: int, witness: Witness, filtered: bool, running: bool
    ) -> Watch | None:
        """Watches what a shim is about to start, or is `running`; None if there is no way to."""
        try:
            feed = self._ebpf_feed(proc, witness, shim, running)
        except PermissionError:
            witness.missed("its processes cannot be inspected without root and CAP_SYS_PTRACE")
            return None
        if not filtered:
            unseen = "clock reads through the vDSO go" if feed else "without eBPF, every leak goes"
            witness.missed(f"it has seccomp=False, so {unseen} unseen")
        elif not feed:
            feed = SeccompFeed(proc, witness)
        method = self.vdso_method if filtered else None
        return Watch(feed, method, lambda: proc.descendants(shim)) if feed else None

    def running(self, tree: ProcessTree, witness: Witness) -> RunningWatch | None:
        """Watches a process that we did not start; None if there is no way to."""
        if not self._probe:
            witness.missed("an attached service can be watched only with eBPF")
            return None
        if self._declared and self.no_patch:
            witness.missed(f"its vDSO cannot be patched: {self.no_patch}")
        feed = EbpfFeed(tree.proc, witness, self._probe, tree.processes, True, tree.outer_id)
        return RunningWatch(feed, tree, patch=self._declared and not self.no_patch)

    def _ebpf_feed(self, proc: ProcFS, witness: Witness, shim: int, running: bool) -> Feed | None:
        if not self._probe:
            return None

        def roots() -> list[int]:
            return [shim, *proc.descendants(shim)] if running else [shim]

        return EbpfFeed(proc, witness, self._probe, roots, adopt=running)


def _override(variable: str, value: str) -> str:
    given = os.environ.get(variable, "")
    if given not in ("", value):
        raise UsageError(f'{variable} is "{given}"', f'Set it to "{value}", or unset it.')
    return f"{variable} is {value}" if given else ""
