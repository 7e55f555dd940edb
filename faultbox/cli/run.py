"""faultbox run"""

from collections.abc import Sequence

from faultbox.model.errors import SpecError, UsageError
from faultbox.model.quantities import parse_seconds


def run(
    *,
    fault: Sequence[str] = (),
    seed: int | None = None,
    pid: int | None = None,
    for_: str | None = None,
    command: Sequence[str] = (),
) -> int:
    """Run one program under faults, without a spec, and exit with its status.

    Args:
        fault: A rule: SYSCALL=ERRNO, SYSCALL=delay:DURATION or SYSCALL=short:BYTES, then
            optionally :PROBABILITY, :GLOB, and :nth=N or :after=N.
        seed: The source of every random decision. By default a new one.
        pid: Fault this running process and its descendants, in place of starting a program.
        for_: With --pid, for how long, such as 30s.
        command: The program and its arguments.

    Example:
        faultbox run --fault 'write=ENOSPC:50%:*.log' -- ./server --port 8080
    """
    from faultbox.cli.options import checked_seed
    from faultbox.faults.rule_text import parse_rule
    from faultbox.report.progress import describe, describe_fault
    from faultbox.report.terminal import indented, note, say
    from faultbox.run.program import run_program

    example = "For example: faultbox run --fault write=EIO:20% -- ./server"
    if bool(command) == (pid is not None):
        raise UsageError("name the program to run after --, or else a --pid", example)
    if (pid is None) != (for_ is None):
        raise UsageError("--pid and --for go together", "For example: --pid 4242 --for 30s")
    if not fault:
        raise UsageError("give at least one --fault", example)
    rules = [parse_rule(text) for text in fault]
    seed = checked_seed(seed)
    if any(rule.probability < 1 for rule in rules):
        say(f"Seed: {seed}")
    if pid is None:
        result = run_program(command, rules, seed)
    else:
        from faultbox.run.running_process import fault_process

        result = fault_process(pid, rules, seed, _seconds(for_), note)
    fired = [describe_fault(report) for report in result.faults if report.matched]
    for text in (*fired, *map(describe, result.diagnostics)):
        say(indented(text, ""))
    return result.exit.shell_code


def _seconds(text: str | None) -> float:
    try:
        return parse_seconds(text)
    except SpecError as error:
        raise UsageError(f"--for: {error.message}", error.suggestion) from None
