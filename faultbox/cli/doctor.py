"""faultbox doctor"""


def doctor() -> int:
    """Check what works on this machine, and name the fix for what does not.

    Example:
        faultbox doctor
    """
    from tabulate import tabulate

    from faultbox.run.doctor import examine

    findings = list(examine())
    rows = [(each.subject, each.state, f"{each.detail}\n{each.fix}".strip()) for each in findings]
    print(tabulate(rows, tablefmt="plain"))
    return 1 if any(each.state == "missing" for each in findings) else 0
