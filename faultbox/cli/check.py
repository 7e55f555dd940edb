"""faultbox check"""

from typing import Literal


def check(spec: str = "faultbox.star", *, format: Literal["text", "json"] = "text") -> int:
    """Find a spec's mistakes without starting anything. Exits with 2 if there is an error.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        format: With json, the findings go to stdout.

    Example:
        faultbox check faultbox.star --format json
    """
    import json

    from faultbox.cli.opening import open_spec
    from faultbox.model.errors import SpecError
    from faultbox.model.results import ExitCode
    from faultbox.report.progress import describe
    from faultbox.report.terminal import indented, say
    from faultbox.run.checking import Finding, check_spec

    try:
        findings = check_spec(open_spec(spec))
    except SpecError as error:
        findings = [Finding.of(error)]
    levels = [finding.diagnostic.level for finding in findings]
    errors, warnings = levels.count("error"), levels.count("warning")
    if format == "json":
        described = [finding.document() for finding in findings]
        print(json.dumps({"ok": not errors, "diagnostics": described}, indent=2))
    else:
        for finding in findings:
            where = f"{finding.location}: " if finding.location else ""
            say(indented(describe(finding.diagnostic, where), ""))
        say(f"{errors} error(s), {warnings} warning(s)")
    return ExitCode.FAILED if errors else ExitCode.PASSED
