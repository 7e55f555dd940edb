"""A running process under rules for a while, with no spec."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.engine import RuleEngine
from faultbox.linux.files import real_path
from faultbox.linux.procfs import ProcFS
from faultbox.model.addresses import AddressBook
from faultbox.model.results import TestEnded
from faultbox.model.rules import SyscallRule
from faultbox.model.sources import Attached
from faultbox.model.syscall_names import SYSCALL_NAMES
from faultbox.run.ending import Interrupts
from faultbox.run.loop import background_loop
from faultbox.run.program import ProgramResult
from faultbox.run.syscall_windows import SyscallWindow
from faultbox.run.windows import Windows
from faultbox.targets.attach.finder import Finder
from faultbox.targets.attach.hold import Hold
from faultbox.targets.base import Exit
from faultbox.targets.injector import Injector
from faultbox.trace.log import EventLog

_POLL = 0.05


def fault_process(
    pid: int, rules: Sequence[SyscallRule], seed: int, seconds: float, notify: Callable[[str], None]
) -> ProgramResult:
    """Ends early at an interrupt, or when the process does."""
    with contextlib.ExitStack() as resources:
        loop = resources.enter_context(background_loop())
        ending = resources.enter_context(Interrupts(loop)).new_ending()
        proc = resources.enter_context(contextlib.closing(ProcFS.own()))
        events = resources.enter_context(contextlib.closing(EventLog(Path(os.devnull))))
        Finder(proc, Attached(pid=pid)).find()
        name = os.path.basename(proc.command_line(pid).partition(" ")[0])
        hold = resources.enter_context(contextlib.closing(Hold(name, proc, pid, ending.fail)))
        resolve = partial(real_path, proc.path(f"{pid}/root"))
        engine = RuleEngine(name, ChoiceRecord(seed), hold.places, AddressBook(), resolve)
        injector = Injector(engine, hold.carrier, SYSCALL_NAMES, events, ending.fail)
        hold.carrier.decider = injector
        windows = Windows(events)
        windows.open(SyscallWindow(injector, rules))
        notify(hold.describe())
        deadline = time.monotonic() + seconds
        with contextlib.suppress(TestEnded):
            while (left := deadline - time.monotonic()) > 0 and not hold.process.has_ended:
                ending.wait(timeout=min(left, _POLL))
        if ending.error:
            raise ending.error
        windows.close_all()
        if hold.process.has_ended:
            notify(f'"{name}" has ended')
    return ProgramResult(Exit(0), windows.reports(), [idle for _, idle in windows.idle_rules()])
