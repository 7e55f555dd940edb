"""faultbox report"""

import os
import sys
from pathlib import Path

from faultbox.model.errors import UsageError


def report(
    bundle: str, *, output: str | None = None, summary: bool = False, full_events: bool = False
) -> int:
    """Turn a bundle into one HTML file that works offline. Runs nothing.

    Args:
        bundle: A .fb file, or a folder that one was extracted into.
        output: The file to write, or - for stdout. By default report_<name>.html by the bundle.
        summary: Leave out the logs, and all events but fault windows, leaks and failures.
        full_events: Keep every event and whole logs, however large the file gets.

    Example:
        faultbox report run.fb --output report.html
    """
    from faultbox.bundle.destination import check_distinct, check_writable, writing
    from faultbox.bundle.reader import Bundle
    from faultbox.bundle.whole_file import replacing
    from faultbox.report.html.page import MOST_BYTES, render
    from faultbox.report.terminal import note, printable, say, warn

    if summary and full_events:
        raise UsageError("report takes --summary or --full-events, not both")
    if output == "":
        raise UsageError("--output needs a file, or - for stdout")
    opened = Bundle.open(bundle)
    if warning := opened.version_warning():
        warn(warning)
    source = Path(os.path.abspath(bundle))
    target = output or str(source.with_name(f"report_{source.name.removesuffix('.fb')}.html"))
    if target != "-":
        inputs = [source, *(source / member.name for member in opened.members())]
        check_distinct({"--output": target}, inputs)
        check_writable(target)
    page = render(opened, summary=summary, full_events=full_events)
    if page.shown < page.events and not summary:
        note(f"the report shows {page.shown:,} of {page.events:,} events; --full-events keeps all")
    if len(page.content) >= MOST_BYTES and not full_events:
        warn(
            f"the report takes {len(page.content) / 1e6:.1f} MB, "
            "since it keeps every test, fault window and leak"
        )
    if target == "-":
        sys.stdout.buffer.write(page.content)
        return 0
    path = Path(target)
    is_device = path.exists() and not path.is_file()
    with writing(path), path.open("wb") if is_device else replacing(path.resolve()) as file:
        file.write(page.content)
    say(printable(f"Report: {target}"))
    return 0
