"""The entry point: finds the command, runs it, and turns what happens into an exit code."""

import errno
import faulthandler
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from faultbox import __version__
from faultbox.cli.help import Command, command_help, overview
from faultbox.linux import heap
from faultbox.model.errors import FaultboxError, OutputError, UsageError, did_you_mean

# A name of several words, such as "capsule replay", puts the command in a group.
COMMANDS = {
    "init": Command("faultbox.cli.init:init", "Write a first spec for a program or a stack."),
    "test": Command("faultbox.cli.test:test", "Run a spec's tests and write a bundle."),
    "check": Command("faultbox.cli.check:check", "Find a spec's mistakes without running it."),
    "plan": Command("faultbox.cli.plan:plan", "List a spec's tests without running them."),
    "run": Command("faultbox.cli.run:run", "Run one program under faults, without a spec."),
    "inspect": Command("faultbox.cli.inspect:inspect", "Show or unpack what a bundle holds."),
    "report": Command("faultbox.cli.report:report", "Turn a bundle into one HTML page."),
    "replay": Command("faultbox.cli.replay:replay", "Run a bundle's tests again."),
    "sweep": Command("faultbox.cli.sweep:sweep", "Try each fault that could land in a test."),
    "shrink": Command("faultbox.cli.shrink:shrink", "Cut a failure down to the faults it needs."),
    "merge": Command("faultbox.cli.merge:merge", "Make one bundle from those of the shards."),
    "diff": Command("faultbox.cli.diff:diff", "Compare two runs, and show how they differ."),
    "lock": Command("faultbox.cli.lock:lock", "Pin the images and programs of a spec."),
    "capsule from-actions": Command(
        "faultbox.cli.capsule_from_actions:from_actions", "Capture a failed GitHub Actions run."
    ),
    "capsule from-bundle": Command("faultbox.cli.capsule:from_bundle", "Capture a failed test."),
    "capsule replay": Command("faultbox.cli.capsule:replay", "Run a capsule's command again."),
    "capsule inspect": Command("faultbox.cli.capsule:inspect", "Show what a capsule holds."),
    "capsule promote": Command("faultbox.cli.capsule:promote", "Mark a capsule as a regression."),
    "capsule list": Command("faultbox.cli.capsule:list_capsules", "List capsules and outcomes."),
    "capsule check": Command("faultbox.cli.capsule:check", "Check that regressions stay fixed."),
    "lease list": Command("faultbox.cli.lease:list_leases", "List the places kept by replays."),
    "lease shell": Command("faultbox.cli.lease:shell", "Open a shell in a kept lease."),
    "lease stop": Command("faultbox.cli.lease:stop", "Remove kept leases."),
    "recipes list": Command("faultbox.cli.recipes:list_recipes", "List the built-in faults."),
    "recipes show": Command("faultbox.cli.recipes:show_recipes", "Print a protocol's recipes."),
    "doctor": Command("faultbox.cli.doctor:doctor", "Check what works on this machine."),
}

_UNABLE = 1
_INTERRUPTED = 130
_HELP_FLAGS = ("--help", "-h")


def main(argv: Sequence[str] | None = None) -> int:
    heap.skip_last_collection()
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows "--" is never ours, whatever it looks like.
    split = words.index("--") if "--" in words else len(words)
    words, rest = words[:split], words[split + 1 :]
    debug = "--debug" in words
    if sys.stderr is None:
        _discard_stderr()
    if sys.stdout is None:
        print("error: stdout is closed. To discard it, redirect it to /dev/null.", file=sys.stderr)
        return _UNABLE
    if argv is None:
        # A crash in native code, such as Starlark's, then says so.
        faulthandler.enable(all_threads=False)
        heap.postpone_first_collection()
    try:
        if debug:
            _log_to_stderr()
        code = _dispatch([word for word in words if word != "--debug"], rest)
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        code = _report(error, debug)
        _settle_output()
    return code


def _dispatch(words: list[str], rest: list[str]) -> int:
    if words[:1] == ["--version"]:
        if words[1:] or rest:
            raise UsageError("--version takes no arguments")
        print(f"faultbox {__version__}")
        return 0
    wants_help = words[:1] == ["help"] or any(word in _HELP_FLAGS for word in words)
    words = [word for word in words if word not in _HELP_FLAGS]
    name, words = _find(words[1:] if words[:1] == ["help"] else words)
    if name not in COMMANDS:
        print(overview(name, COMMANDS), file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else _UNABLE
    if wants_help:
        print(command_help(name, COMMANDS[name]))
        return 0

    from faultbox.cli.arguments import bind
    from faultbox.report.workflow_commands import guard_streams

    guard_streams()
    module, _, function = COMMANDS[name].target.partition(":")
    return int(bind(name, getattr(import_module(module), function), words, rest)())


def _find(words: list[str]) -> tuple[str, list[str]]:
    """The command or group that the first words name, and the words after them."""
    path: list[str] = []
    for word in words:
        if " ".join(path) in COMMANDS:
            break
        names = [name.split() for name in COMMANDS]
        choices = [name[len(path)] for name in names if name[: len(path)] == path]
        if word.startswith("-"):
            known = did_you_mean(word, ("--help", "--version", "--debug"))
            raise UsageError(
                f'"{word}" is not a global flag', f"{known} A command's own flags come after it."
            )
        if word not in choices:
            raise UsageError(
                f'"{" ".join([*path, word])}" is not a command', did_you_mean(word, choices)
            )
        path.append(word)
    return " ".join(path), words[len(path) :]


def _report(error: BaseException, debug: bool) -> int:
    if isinstance(error, BrokenPipeError) and not debug:
        return _UNABLE
    if debug:
        import traceback

        traceback.print_exception(error)
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = OutputError(
            f"cannot write {error.filename or 'a file'}: {error.strerror}",
            "Free some space for output and temporary files, or set TMPDIR to another disk.",
        )
    if isinstance(error, FaultboxError):
        from faultbox.report import terminal

        terminal.error(error)
    elif not debug:
        text = "".join(char if char.isprintable() else " " for char in str(error))
        print(
            f"error: unexpected {type(error).__name__}: {text} (rerun with --debug for details)",
            file=sys.stderr,
        )
    return _UNABLE


def _discard_stderr() -> None:
    """Left closed, descriptor 2 would go to the next file opened, and messages into that file."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.set_inheritable(2, True)
    sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def _settle_output() -> None:
    """Drops output that cannot be written, which Python would complain about as it exits."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _log_to_stderr() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("debug: %(relativeCreated)6dms %(name)s: %(message)s"))
    logger = logging.getLogger("faultbox")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
