"""One program under rules, with no spec."""

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from faultbox.faults import coverage
from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.engine import RuleEngine
from faultbox.linux.seccomp import build_filter
from faultbox.linux.shim_link import ShimLink
from faultbox.model.addresses import AddressBook
from faultbox.model.errors import FaultboxError
from faultbox.model.places import Places
from faultbox.model.results import Diagnostic, FaultReport
from faultbox.model.rules import SyscallRule
from faultbox.run.syscall_windows import SyscallWindow
from faultbox.run.windows import Windows
from faultbox.targets.base import Exit
from faultbox.targets.injector import Injector
from faultbox.targets.launcher import LocalShim, explain_failure, find_program
from faultbox.trace.log import EventLog

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_WAKE_UP = signal.SIGURG
_SENT_BY_TERMINAL = 0x80


class ProgramResult(msgspec.Struct, frozen=True):
    exit: Exit
    faults: list[FaultReport]
    diagnostics: list[Diagnostic]


def run_program(command: Sequence[str], rules: Sequence[SyscallRule], seed: int) -> ProgramResult:
    """The rules are in force from the program's first instruction."""
    program = find_program(command[0])
    spelled = command[0] if shutil.which(command[0]) else str(program)
    name, cwd = program.name, os.getcwd()
    filtered = coverage.with_near_misses(syscall for rule in rules for syscall in rule.syscalls)
    places = Places("", cwd, cwd, os.path.realpath(tempfile.gettempdir()))
    errors: list[FaultboxError] = []

    def wake_up(_: Future[Any] | None = None) -> None:
        os.kill(os.getpid(), _WAKE_UP)

    def on_error(error: FaultboxError) -> None:
        errors.append(error)
        wake_up()

    with contextlib.ExitStack() as resources:
        # Before any thread starts, so that all of them leave these signals to `sigwaitinfo`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, _WAKE_UP})
        resources.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        events = resources.enter_context(contextlib.closing(EventLog(Path(os.devnull))))
        shim = LocalShim(name, ["--", spelled, *command[1:]], on_error, on_terminal=True)
        link = resources.enter_context(contextlib.closing(shim)).link
        engine = RuleEngine(name, ChoiceRecord(seed), places, AddressBook())
        injector = Injector(engine, link, filtered, events, on_error)
        windows = Windows(events)
        link.decider = injector
        link.listen()
        link.exited.add_done_callback(wake_up)
        windows.open(SyscallWindow(injector, rules))
        link.launch(build_filter(filtered), None)
        while not errors and not link.exited.done():
            _forward_next_signal(link)
        if errors:
            raise errors[0]
        if link.failure:
            raise explain_failure(program, link.failure)
        windows.close_all()
    idle = [diagnostic for _, diagnostic in windows.idle_rules()]
    return ProgramResult(Exit(link.exited.result()), windows.reports(), idle)


def _forward_next_signal(link: ShimLink) -> None:
    received = signal.sigwaitinfo({*_FORWARDED, _WAKE_UP})
    # The terminal has sent its own signals to the program too.
    if received.si_signo != _WAKE_UP and received.si_code != _SENT_BY_TERMINAL:
        link.signal(received.si_signo)
