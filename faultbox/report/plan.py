"""A plan, for people and for Graphviz."""

import json
from collections.abc import Iterator
from typing import Any

from faultbox.report.terminal import printable


def plan_text(plan: dict[str, Any]) -> str:
    return "\n".join(map(printable, _text_lines(plan)))


def plan_dot(plan: dict[str, Any]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = []
    for service in plan["services"]:
        name = quoted(service["name"])
        lines.append(f"{name} [shape=box];")
        lines += [f"{name} -> {quoted(needed)};" for needed in service["depends_on"]]
    lines += [f"{quoted(plan['spec'])} -> {quoted(test['name'])};" for test in plan["tests"]]
    return "\n  ".join(["digraph plan {", *lines]) + "\n}"


def _text_lines(plan: dict[str, Any]) -> Iterator[str]:
    yield f"Services ({len(plan['services'])}), in the order in which they start:"
    for service in plan["services"]:
        ports = [f"{i['name']} ({i['protocol']}, {i['port']})" for i in service["interfaces"]]
        needs = f"; after {', '.join(service['depends_on'])}" if service["depends_on"] else ""
        yield f"  {service['name']}: {', '.join(ports) or 'no interface'}{needs}"
    yield f"Tests ({len(plan['tests'])}):"
    yield from (f"  {test['name']}" for test in plan["tests"])
