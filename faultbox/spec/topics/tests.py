"""Finds the tests: the root file's own top-level functions whose names start with `test_`."""

from faultbox.model.errors import Location, SpecError
from faultbox.model.suite import TestCase
from faultbox.spec.calls import Builtin, Call


def _declare_test(call: Call) -> None:
    name, body = call.args
    root = call.context.sources.root
    first, *later = (found for found in root.definitions if found.name == name)
    location = Location(root.name, first.line)
    if later:
        raise SpecError(
            f"{name} is already defined at {location}",
            "Rename one of them, or the first would never run.",
            location=Location(root.name, later[0].line),
        )
    if first.required_parameters:
        raise SpecError(
            f"the test {name} has the required parameter {first.required_parameters[0]}",
            'A test is called with no arguments. If it is a helper, drop "test_" from its name.',
            location=location,
        )
    call.context.tests[name] = TestCase(name, body.callback, location)


BUILTINS: dict[str, Builtin] = {"_declare_test": _declare_test}
