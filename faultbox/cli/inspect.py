"""faultbox inspect"""

import sys

from faultbox.cli.arguments import SEVERAL_BUNDLES
from faultbox.model.errors import UsageError


def inspect(bundle: str, member: str | None = None, *, extract: str | None = None) -> int:
    """Show what a bundle holds, print one of its files, or unpack it. Runs nothing.

    Args:
        bundle: A .fb file, or a folder that one was extracted into.
        member: A file of the bundle to write to stdout, such as trace.json.
        extract: A folder to unpack the bundle into. No existing file is replaced.

    Example:
        faultbox inspect run.fb manifest.json | jq .summary
    """
    from faultbox.bundle.reader import Bundle
    from faultbox.report.terminal import printable, warn

    if member is not None and extract is not None:
        raise UsageError("inspect takes a member or --extract, not both")
    if extract == "":
        raise UsageError("--extract needs a folder")
    opened = Bundle.open(bundle)
    if member and member.endswith(".fb") and member not in (m.name for m in opened.members()):
        raise UsageError(f'{bundle} has no member "{member}"', SEVERAL_BUNDLES)
    if warning := opened.version_warning():
        warn(warning)
    if extract is not None:
        opened.extract(extract)
        print(printable(f"Extracted {len(opened.members())} files to {extract}"), file=sys.stderr)
    elif member is None:
        from faultbox.report.bundle_summary import bundle_summary

        print(bundle_summary(opened))
    elif sys.stdout.isatty():
        import codecs

        # Exact bytes are for pipes and files; a terminal would obey the escapes among them.
        for text in codecs.iterdecode(opened.content(member), "utf-8", "backslashreplace"):
            sys.stdout.write("\n".join(map(printable, text.split("\n"))))
    else:
        opened.copy_member(member, sys.stdout.buffer)
    sys.stdout.flush()
    return 0
