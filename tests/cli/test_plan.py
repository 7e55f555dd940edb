import json

from tests.targets.server import members

SPEC = """
db = service("db", "touch", interface("main", "redis", 6390), args=["started"])
api = service("api", "no-such-program", depends_on=[db])

def test_b():
    fail("ran")

def test_a():
    fail("ran")
"""


def test_plan_lists_services_and_tests_and_starts_nothing(project):
    project.write("specs/faultbox.star", SPEC)
    text = project.faultbox("plan", "specs").expect(0).stdout
    assert "db: main (redis, 6390)\n  api: no interface; after db\n" in text
    assert "Tests (2):\n  test_a\n  test_b\n" in text
    dot = project.faultbox("plan", "specs", "--format", "dot").expect(0).stdout
    assert dot.startswith("digraph") and '"api" -> "db";' in dot
    assert [each.name for each in project.folder.rglob("*.*")] == ["faultbox.star"]
    assert not (project.folder / "specs/started").exists()


def test_the_json_plan_is_the_one_in_the_bundle(project):
    project.run_spec(SPEC, "--bundle", "run.fb").expect(2)
    plan = project.faultbox("plan", "--format=json").expect(0).stdout
    assert plan.encode() == members(project.folder / "run.fb")["plan.json"]
    assert [test["name"] for test in json.loads(plan)["tests"]] == ["test_a", "test_b"]
