"""The watch over a process that was running before we came, and that must be left as it was."""

import contextlib
import os
import signal
import struct
import subprocess

from faultbox.linux.process_tree import ProcessTree
from faultbox.linux.shim_link import shim_path
from faultbox.linux.watch import vdso
from faultbox.linux.watch.ebpf_feed import EbpfFeed
from faultbox.linux.watch.watch import Watch

_WORTH_RETRYING = (3, -signal.SIGALRM)
_TRIES = 20
_ROUNDS = 3
_ELF_HEADER = 64


class RunningWatch(Watch):
    """Its programs know where the vDSO's functions are, so each one's first bytes become a jump."""

    def __init__(self, feed: EbpfFeed, tree: ProcessTree, patch: bool) -> None:
        super().__init__(feed, None, tree.processes)
        self._ebpf = feed
        self._tree = tree
        self._patch = patch

    def patch(self) -> bool:
        """Whether it is now patched. Stopping its threads takes ptrace, so precede any tracer."""
        if self._patch and (problem := self._rewrite_all(patched=True)):
            self._feed.witness.missed(f"its vDSO could not be patched: {problem}")
            return False
        return self._patch

    def begin_test(self) -> None:
        # Again, for processes that have appeared since. The others are not stopped.
        self.patch()
        super().begin_test()

    def close(self) -> None:
        super().close()
        if not self._patch:
            return
        if self._ebpf.execs:
            self._feed.witness.missed("it started a program, whose vDSO was not patched")
        if problem := self._rewrite_all(patched=False):
            self._feed.witness.missed(f"its vDSO is still patched, which slows it: {problem}")

    def _rewrite_all(self, patched: bool) -> str:
        """Returns what went wrong, if anything. More rounds catch what was forked meanwhile."""
        done: set[int] = set()
        problem = ""
        for _ in range(_ROUNDS):
            for pid in set(self._tree.processes()) - done:
                done.add(pid)
                try:
                    with contextlib.suppress(*vdso.UNMAPPED):
                        problem = self._rewrite(pid, patched) or problem
                except OSError as error:
                    problem = str(error.strerror)
        return problem

    def _rewrite(self, pid: int, patched: bool) -> str:
        layout, proc = vdso.layout(), self._tree.proc
        base = vdso.areas(proc, pid)["vdso"][0]
        code, starts = vdso.trampolines(layout, counter=0)
        # The originals can no longer be called, so every clock goes to the kernel.
        starts["clock_gettime"] = starts["wall"]
        pokes = []
        with vdso.open_memory(proc, pid) as memory:
            if os.pread(memory, _ELF_HEADER, base) not in (b"", layout.image[:_ELF_HEADER]):
                return "it is a 32-bit program" if patched else ""
            tail = os.pread(memory, len(code), base + layout.tail)
            if any(tail) and tail != code:
                return "another run that started it has patched it" if patched else ""
            if patched and tail != code:
                # These stay: a thread may be inside one, and nothing leads there afterwards.
                os.pwrite(memory, code, base + layout.tail)
            for name, entry in layout.entries.items():
                word = layout.image[entry : entry + 8]
                if patched:
                    word = b"\xe9" + struct.pack("=i", starts[name] - entry - 5) + word[5:]
                if os.pread(memory, 8, base + entry) != word:
                    pokes.append(f"{base + entry:x}:{int.from_bytes(word, 'little'):x}")
        return self._poke(pid, pokes) if pokes else ""

    def _poke(self, pid: int, pokes: list[str]) -> str:
        command = [str(shim_path()), "--poke", str(pid), *pokes]
        for _ in range(_TRIES):
            done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
            if not done.returncode or self._tree.proc.is_exiting(pid):
                return ""
            if done.returncode not in _WORTH_RETRYING:
                return done.stderr.strip()
        return "its threads could not be stopped"
