import json

import pytest

from faultbox.cli.main import main

WEB = 'web = service("web", "touch", interface("main", "http", 8080), args = ["started"])\n'


@pytest.fixture
def check(project, capsys):
    def run(text):
        code = main(["check", str(project.write("faultbox.star", text)), "--format=json"])
        report = json.loads(capsys.readouterr().out)
        assert code == (0 if report["ok"] else 2)
        assert not (project.folder / "started").exists()
        return report["ok"], report["diagnostics"]

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('fault_start(web, write = deny("eioo"))', '"EIOO" is not an errno'),
        ('fault_start(web, wrte = deny("EIO"))', '"wrte" is not a syscall'),
        ('web.get(pth = "/")', 'no keyword "pth"'),
        ("undefined()", '"undefined" is not defined'),
    ],
)
def test_a_mistake_after_a_step_is_an_error(check, line, message):
    ok, [found] = check(
        f'{WEB}def test_a():\n    assert_eq(web.get(path = "/").status, 7)\n    {line}'
    )
    assert not ok and message in found["message"] and found["line"] == 4


def test_what_may_be_due_to_a_made_up_answer_is_no_error(check):
    ok, [found] = check(WEB + 'def test_a(): web.get(path = "/").data["id"]')
    assert ok and found["code"] == "PARTLY_CHECKED"
    assert not check(WEB + 'def test_a(): None["id"]')[0]


@pytest.mark.parametrize(
    ("text", "ok", "code"),
    [
        ("def test_a(:", False, "SPEC_SYNTAX"),
        (WEB, False, "SPEC_LOAD_FAILED"),
        ('service("a", "./absent")\ndef test_a(): pass', False, "LAUNCH_FAILED"),
        ("def test_a():\n\treturn\n\tassert_true(False)", True, "SPEC_LINT"),
    ],
)
def test_each_kind_of_finding(check, text, ok, code):
    passed, findings = check(text)
    assert (passed, [each["code"] for each in findings]) == (ok, [code])


def test_text_names_the_line(project):
    project.write("faultbox.star", 'def test_a():\n    sleep("soon")')
    assert "faultbox.star:2: " in project.faultbox("check").expect(2).stderr
