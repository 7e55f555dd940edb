"""init --from-compose and --sidecar."""

import pytest
import yaml

from faultbox.spec import load_spec
from tests.harness import Project
from tests.image.test_compose import stack_of
from tests.images import base_image

STACK = """\
x-common: &common
  restart: always
  environment:
    MODE: no
    COST: $$5
    TAG: ${TAG:-${OTHER:-latest}}
    DB_URL: postgres://app:${DB_PASSWORD}@db/app
services:
  web:
    <<: *common
    image: web:${WEB_VERSION}
    entrypoint: /bin/serve
    command: --title "two wörds"
    env_file: [web.env, {path: absent.env, required: false}]
    ports: ["22:22", "127.0.0.1:18080:8080", {target: 53, published: 1053, protocol: udp}]
    depends_on:
      db: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
  migrate:
    image: web
  db:
    image: postgres:16
    environment: ["POSTGRES_PASSWORD=${DB_PASSWORD:-weak}", POSTGRES_DB=app]
    volumes: ["data:/var/lib/postgresql/data"]
"""


@pytest.fixture
def stack(project):
    project.write("compose.yaml", STACK)
    project.write(".env", "\ufeffWEB_VERSION=3\r\nDB_PASSWORD=hunter2\r\n")
    project.write("web.env", "MODE=overruled\nAPI_TOKEN=hunter3\nexport RAW='$x' # why\n")
    return project


def test_a_stack_is_carried_over(stack):
    done = stack.faultbox("init", "--from-compose", env={"TAG": "", "OTHER": ""}).expect(0)
    path = stack.folder / "faultbox.star"
    assert "hunter" not in path.read_text() + done.stderr
    for said in (
        "restart",
        "migrate is left out",
        "entrypoint",
        "API_TOKEN, DB_PASSWORD",
        "volume",
    ):
        assert said in done.stderr
    services = load_spec(path, getenv=lambda name: f"<{name}>").suite.services
    assert list(services) == ["db", "web"]
    assert dict(services["db"].env) == {"POSTGRES_PASSWORD": "<DB_PASSWORD>", "POSTGRES_DB": "app"}
    assert list(services["web"].args) == ["/bin/serve", "--title", "two wörds"]
    assert dict(services["web"].env) == {
        "MODE": "no",
        "COST": "$5",
        "TAG": "latest",
        "DB_URL": "postgres://app:<DB_PASSWORD>@db/app",
        "API_TOKEN": "<API_TOKEN>",
        "RAW": "$x",
    }
    for line in (
        'image = "web:3"',
        'interface("main", "postgres", 5432)',
        'interface("main", "http", 8080)',
        'interface("tcp22", "tcp", 22)',
        "ports = {8080: 18080, 53: 1053}",
        "depends_on = [db]",
    ):
        assert line in path.read_text()
    unset = stack.faultbox("plan", env={"DB_PASSWORD": ""}).expect(1)
    assert "set the environment variable DB_PASSWORD" in unset.stderr


def test_the_sidecar_is_given_the_secrets_that_its_spec_reads(stack):
    stack.faultbox("init", "--sidecar").expect(0)
    override = yaml.safe_load((stack.folder / "compose.faultbox.yaml").read_text())
    assert override["services"]["faultbox"]["pid"] == "service:web"
    assert override["services"]["faultbox"]["environment"] == ["DB_PASSWORD"]
    stack.faultbox("plan", env={"DB_PASSWORD": "x"}).expect(0)


def test_both_files_are_written_or_neither(stack):
    override = stack.write("compose.faultbox.yaml", "mine")
    stack.faultbox("init", "--sidecar").expect(1)
    assert override.read_text() == "mine"
    assert not (stack.folder / "faultbox.star").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no services"),
        ("services: [", "compose.yaml:1"),
        ("services: &a {a: *a}", "holds itself"),
        ("services: {a: {image: redis, depends_on: [a]}}", "cycle"),
        ("services: {a: {image: redis, depends_on: [b]}}", "not a service"),
        ("services: {a: {image: redis, ports: [http]}}", "not a port"),
        ("services: {a: {image: redis, environment: 3}}", "must be a list or a mapping"),
        ("services: {a: {image: redis, env_file: absent}}", "cannot read"),
        ("services: {a: {image: '${FAULTBOX_UNSET:?give one}'}}", "give one"),
        ("services: {a: {image: 'x${A'}}", "not a valid variable"),
        ("services: {a: {image: worker}}", "has a port to test"),
    ],
)
def test_a_bad_file_is_explained(project, text, message):
    project.write("compose.yaml", text)
    assert message in project.faultbox("init", "--from-compose").expect(1).stderr


@pytest.mark.parametrize(("example", "tests"), [("unmodified", 4), ("wrapped", 4), ("postgres", 5)])
def test_an_example_passes_as_containers_and_with_the_sidecar(tmp_path, example, tests):
    with stack_of(example, tmp_path) as stack:
        project = Project(stack.folder / example)
        words = ["--from-compose", "--output", "containers.star"]
        project.faultbox("init", *words, env={"BASE": base_image()}).expect(0)
        done = project.faultbox("test", "containers.star", "--require-faults", timeout=300)
        assert f"{tests} passed, 0 failed" in done.expect(0).stderr

        project.faultbox("init", "--sidecar", "--output", "attach.star").expect(0)
        override = project.folder / "compose.faultbox.yaml"
        done = stack.compose("-f", override, "run", "--rm", "faultbox-sidecar")
        assert done.code == 0, done.stdout + done.stderr
        assert "2 passed, 0 failed" in done.stdout + done.stderr
