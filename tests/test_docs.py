"""The manual works: the tutorial runs, the specs load and the links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from faultbox.spec import load_spec
from tests.support import ROOT, free_port, need_descriptors

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# What a fragment may use without defining it. Each may use those above it.
PREAMBLE = {
    "db": 'service("db", "db", interface("main", "postgres", 15001))',
    "cache": 'service("cache", "cache", interface("main", "redis", 15002))',
    "api": 'service("api", "api", interface("main", "http", 15003))',
    "payments": 'service("payments", "payments", interface("api", "http", 15004))',
    "disk_full": 'fault_assumption("disk_full", target = db, write = deny("ENOSPC"))',
    "stock_down": 'fault_assumption("stock_down", target = api, connect = deny("ECONNREFUSED"))',
}
SCENARIOS = ("browse", "buy", "checkout", "log_in", "order")
NEEDS_A_TEST = re.compile(
    r"^(\w+ = )?(fault|fault_start|assert_\w+|events|parallel|trace)\(", re.MULTILINE
)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page, *languages):
    return [each for each in tokens(page) if each.type == "fence" and each.info in languages]


def whole_spec(block):
    loads = "".join(re.findall(r"^load\(.*\n", block, re.MULTILINE))
    body = re.sub(r"^load\(.*\n", "", block, flags=re.MULTILINE)
    defined = {a or b for a, b in re.findall(r"^(?:(\w+) =|def (\w+))", body, re.MULTILINE)}
    parts = [f"def {name}():\n    return None" for name in SCENARIOS if name not in defined]
    wanted = body
    for name, value in reversed(PREAMBLE.items()):
        if name not in defined and re.search(rf"\b{name}\b", wanted):
            parts.insert(0, f"{name} = {value}")
            wanted += f"\n{value}"
    if NEEDS_A_TEST.search(body):
        body = "def test_fragment():\n" + textwrap.indent(body, "    ")
    return "\n".join([loads, *parts, body])


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block.content, id=f"{page.relative_to(ROOT)}:{block.map[0] + 1}")
        for page in PAGES
        for block in blocks(page, "python", "starlark")
    ],
)
def test_a_spec_in_the_manual_loads(tmp_path, block):
    path = tmp_path / "faultbox.star"
    path.write_text(whole_spec(block))
    load_spec(path)


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    broken = []
    for link in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        if re.match("[a-z]+:", link):
            continue
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_tutorial(tmp_path):
    need_descriptors()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    port, failures = str(free_port()), []
    for block in blocks(ROOT / "docs" / "tutorial.md", "sh"):
        script = block.content.replace("18090", port)
        for command in [script] if "<<" in script else script.splitlines():
            done = subprocess.run(
                ["sh", "-ec", command], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            stated = re.search(r"# exits with (\d)", command)
            assert done.returncode == (int(stated[1]) if stated else 0), command + done.stderr
            if stated:
                failures.append(done.stderr)
    first, replayed = failures
    for output in (first, replayed):
        assert "a lost note must not be acknowledged" in output
        assert "ENOSPC" in output
