"""--normalize, --shiviz and `faultbox diff`."""

import json
import re
from collections import Counter

import pytest

from faultbox.cli.main import main
from tests.harness import Project
from tests.targets.server import declare

SECRET = "hunter2-hunter2"
TESTS = f"""
def test_a_writes():
    rule = deny("EIO", path="*.log", probability="50%")
    assert_true(fault(database, write=rule, run=lambda: database.send(data="two")))

def test_b_secret():
    rule = deny("EIO", path="{SECRET}")
    assert_true(fault(database, write=rule, run=lambda: database.send(data="one")))
"""


def record(folder, programs, seed):
    project = Project(folder)
    # One password is also the service's name, which a bundle does not mask.
    env = f'env={{"API_TOKEN": "{SECRET}", "PASSWORD": "database"}}'
    spec = declare(programs.c("repeat_server"), name="database", extra=env) + TESTS
    files = ["--bundle=run.fb", "--output=trace.json", "--normalize=run.norm", "--shiviz=run.log"]
    project.run_spec(spec, "--seed", seed, *files).expect(0)
    project.faultbox("inspect", "run.fb", "--extract", "unpacked").expect(0)
    return project.folder


@pytest.fixture(scope="module")
def first(tmp_path_factory, programs):
    return record(tmp_path_factory.mktemp("first"), programs, 7)


@pytest.fixture(scope="module")
def again(tmp_path_factory, programs):
    return record(tmp_path_factory.mktemp("là bas"), programs, 7)


@pytest.fixture(scope="module")
def other_seed(tmp_path_factory, programs):
    return record(tmp_path_factory.mktemp("other"), programs, 8)


@pytest.fixture
def diff(capsys):
    def diff(*paths):
        code = main(["diff", *map(str, paths)])
        return code, "".join(capsys.readouterr())

    return diff


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "saved é"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_one_seed_gives_the_same_bytes_in_another_folder_on_another_port(first, again):
    text = (first / "run.norm").read_text()
    assert text == (again / "run.norm").read_text()
    assert text.startswith("faultbox normalized trace v1\n\ntest test_a_writes: passed\n")
    assert "  [database write $DATA/b.log]\n" in text and "    deny(EIO)\n" in text


@pytest.mark.parametrize("name", ["run.norm", "run.log"])
def test_secrets_are_masked(first, name):
    text = (first / name).read_text()
    assert SECRET not in text and "path=[masked]" in text


@pytest.mark.parametrize("mine", ["run.norm", "run.fb", "trace.json"])
@pytest.mark.parametrize("theirs", ["run.norm", "run.fb", "trace.json", "unpacked"])
def test_every_form_compares_with_every_other(diff, first, again, other_seed, mine, theirs):
    assert diff(first / mine, again / theirs) == (0, "No difference in 2 tests.\n")
    code, shown = diff(first / mine, other_seed / theirs)
    assert code == 2 and "test_b_secret" not in shown
    assert re.match(r"test_a_writes:\n  event \d+ of \[database write \$DATA/[ab].log\]", shown)
    assert "deny(EIO)" in shown and "allow" in shown


@pytest.mark.parametrize("name", ["run.norm", "trace.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(diff, save, first, name, encoding):
    text = "\r\n" + (first / name).read_text().replace("\n", " \r\n").rstrip()
    assert diff(save(text.encode(encoding)), first / "run.fb")[0] == 0


def test_the_order_of_keys_and_tests_does_not_count(diff, save, first):
    trace = json.loads((first / "trace.json").read_text())
    trace["tests"].reverse()
    assert diff(save(json.dumps(trace, sort_keys=True, indent=2)), first / "run.norm")[0] == 0


def test_a_test_on_one_side_only_is_a_difference(diff, save, first):
    trace = json.loads((first / "trace.json").read_text())
    del trace["tests"][1]
    paths = save(json.dumps(trace)), first / "run.fb"
    expected = (2, f"test_b_secret:\n  the test is only in {paths[1]}\n")
    assert diff(*paths) == diff(*reversed(paths)) == expected


def test_an_outcome_is_a_difference_and_stays_text(diff, save, first):
    text = (first / "run.norm").read_text().replace("secret: passed", "secret: failed\x1b[2J")
    code, shown = diff(save(text), first / "run.fb")
    assert code == 2 and r"the outcome is failed\x1b[2J in" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\ufeff\r\n", "empty"),
        ("hello\n", "not a Faultbox trace"),
        (b"\x89PNG\r\n", "not UTF-8"),
        ('{"tests": []}', "not a Faultbox trace"),
        ('{"version": 2, "tests": []}', "no tests"),
        ('{"version": 2, "tests": [1]}', "not an object"),
        ('{"version": 2, "tests": [{"name": "a", "outcome": "passed"}]}', "no name, outcome or"),
        ("faultbox normalized trace v1\nend\n", "no tests"),
        ("faultbox normalized trace v2\ntest a: passed\nend\n", "v2"),
        ("faultbox normalized trace v1\ntest a: passed\n<<<<<<< HEAD\nend\n", "line 3"),
        ("faultbox normalized trace v1\ntest a: passed\n    allow\nend\n", "line 3"),
        ("faultbox normalized trace v1\ntest a: passed\nend\ntest b: passed\n", "line 4"),
    ],
)
def test_an_unusable_file_does_not_equal_itself(diff, save, content, cause):
    path = save(content)
    code, shown = diff(path, path)
    assert code == 1 and f"cannot compare {path}" in shown and cause in shown


@pytest.mark.parametrize("name", ["run.norm", "trace.json", "run.fb"])
def test_a_file_that_was_cut_short_is_an_error(diff, save, first, name):
    whole = (first / name).read_bytes()
    for size in (1, 30, len(whole) // 2, len(whole) - 5):
        path = save(whole[:size])
        code, shown = diff(path, path)
        assert code == 1 and str(path) in shown


def test_a_missing_file_is_an_error(diff, first):
    code, shown = diff(first / "run.fb", first / "absent")
    assert code == 1 and "absent: No such file" in shown


def test_shiviz_can_parse_the_log_with_its_own_first_lines(first):
    parser, delimiter, log = (first / "run.log").read_text().split("\n", 2)
    parser, delimiter = (re.compile(x.replace("(?<", "(?P<"), re.M) for x in (parser, delimiter))
    before, *parts = delimiter.split(log)
    tests = json.loads((first / "trace.json").read_text())["tests"]
    assert (before, parts[::2]) == ("", [test["name"] for test in tests])
    for execution, test in zip(parts[1::2], tests, strict=True):
        ticks, links = Counter(), 0
        for event in parser.finditer(execution):
            host, clock = event["host"], json.loads(event["clock"])
            ticks[host] += 1
            assert clock.pop(host) == ticks[host]
            assert all(0 < tick <= ticks[other] for other, tick in clock.items())
            links += len(clock)
        assert ticks.total() == len(test["events"]) and links
        assert not parser.sub("", execution).strip()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--normalize", "faultbox.star/a"], "faultbox.star"),
        (["--shiviz", "."], "it is a folder"),
        (["--normalize", "a", "--shiviz", "./a"], "--normalize names the same file"),
        (["--normalize", "faultbox.star"], "the run reads it"),
    ],
)
def test_destinations_are_checked_before_the_tests(project, flags, cause):
    spec = "def test_a():\n    assert_true(True)\n"
    run = project.run_spec(spec, *flags).expect(1)
    assert cause in run.stderr and "PASS" not in run.stderr
    assert (project.folder / "faultbox.star").read_text() == spec
