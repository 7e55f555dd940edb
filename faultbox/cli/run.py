"""faultbox run"""

from collections.abc import Sequence

from faultbox.model.errors import UsageError


def run(*, fault: Sequence[str] = (), seed: int | None = None, command: Sequence[str] = ()) -> int:
    """Run one program under faults, without a spec, and exit with its status.

    Args:
        fault: A rule: SYSCALL=ERRNO, SYSCALL=delay:DURATION or SYSCALL=short:BYTES, then
            optionally :PROBABILITY, :GLOB, and :nth=N or :after=N.
        seed: The source of every random decision. By default a new one.
        command: The program and its arguments.

    Example:
        faultbox run --fault 'write=ENOSPC:50%:*.log' -- ./server --port 8080
    """
    from faultbox.cli.running import checked_seed
    from faultbox.faults.rule_text import parse_rule
    from faultbox.report.progress import describe, describe_fault
    from faultbox.report.terminal import indented, say
    from faultbox.run.program import run_program

    example = "For example: faultbox run --fault write=EIO:20% -- ./server"
    if not command:
        raise UsageError("name the program to run after --", example)
    if not fault:
        raise UsageError("give at least one --fault", example)
    rules = [parse_rule(text) for text in fault]
    seed = checked_seed(seed)
    if any(rule.probability < 1 for rule in rules):
        say(f"Seed: {seed}")
    result = run_program(command, rules, seed)
    fired = [describe_fault(report) for report in result.faults if report.matched]
    for text in (*fired, *map(describe, result.diagnostics)):
        say(indented(text, ""))
    return result.exit.shell_code
