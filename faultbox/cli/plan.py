"""faultbox plan"""

from typing import Literal


def plan(spec: str = "faultbox.star", *, format: Literal["text", "json", "dot"] = "text") -> int:
    """List a spec's services and tests without starting anything.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        format: For people, for scripts, or for Graphviz.

    Example:
        faultbox plan --format json
    """
    from faultbox.bundle.plan import plan_document, plan_json
    from faultbox.cli.running import open_spec
    from faultbox.report.plan import plan_dot, plan_text
    from faultbox.run.planning import plan_leaves

    loaded = open_spec(spec)
    plan_leaves(loaded)
    suite = loaded.suite
    if format == "json":
        print(plan_json(suite).decode(), end="")
    else:
        print((plan_dot if format == "dot" else plan_text)(plan_document(suite)))
    return 0
