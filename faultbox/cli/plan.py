"""faultbox plan"""

from typing import Literal

from faultbox.model.errors import UsageError


def plan(
    spec: str = "faultbox.star",
    *,
    format: Literal["text", "json", "dot"] = "text",
    coverage: bool = False,
    suggest: bool = False,
) -> int:
    """List a spec's services, tests and leaves without starting anything.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        format: For people, for scripts, or for Graphviz.
        coverage: Also show which tests fault each dependency, and those that none does.
        suggest: Print a test for each dependency that none faults, to paste into the spec.

    Example:
        faultbox plan --coverage
    """
    from msgspec.structs import asdict

    from faultbox.bundle.packing import json_bytes
    from faultbox.bundle.plan import plan_document
    from faultbox.cli.opening import open_spec
    from faultbox.report.plan import plan_dot, plan_text, suggestions_text
    from faultbox.run.dependency_coverage import dependency_coverage
    from faultbox.run.planning import plan_leaves
    from faultbox.run.suggestions import suggest_tests

    if suggest and format == "dot":
        raise UsageError("--suggest has no place in a graph", "Use --format text or json.")
    loaded = open_spec(spec)
    leaves = plan_leaves(loaded)
    document = plan_document(loaded.suite)
    dependencies = dependency_coverage(loaded, leaves) if coverage or suggest else []
    if coverage:
        document["coverage"] = [asdict(each) for each in dependencies]
    if suggest:
        document["suggestions"] = suggest_tests(loaded, dependencies)
    if format == "json":
        print(json_bytes(document).decode(), end="")
    elif format == "dot":
        print(plan_dot(document))
    else:
        print((suggestions_text if suggest else plan_text)(document))
    return 0
