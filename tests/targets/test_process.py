"""What a started program gets, and when it counts as ready."""

import os
import socket

from tests.support import free_port
from tests.targets.server import server


def life(run):
    events = run.test()["events"]
    return [(each["service"], each["type"]) for each in events if "service_" in each["type"]]


def test_services_start_in_dependency_order_and_know_each_other(project, programs):
    port = free_port()
    body = f"""
    def test_variables():
        for each in (api, db):
            assert_eq(each.send(data="env FAULTBOX_DB_MAIN_ADDR"), "localhost:{port}")
            assert_eq(each.send(data="env FAULTBOX_DB_MAIN_HOST"), "localhost")
            assert_eq(each.send(data="env FAULTBOX_API_MAIN_PORT"), str(api.main.port))
        assert_true(api.send(data="env FAULTBOX_DATA_DIR") != db.send(data="env FAULTBOX_DATA_DIR"))
    """
    spec = server(programs, port=port)
    spec += server(programs, body, f"needs={port}", name="api", extra="depends_on=[db]")
    run = project.run_spec(spec).expect(0)
    assert run.test()["assertions"] == 7
    assert life(run) == [
        ("db", "service_started"),
        ("db", "service_ready"),
        ("api", "service_started"),
        ("api", "service_ready"),
    ]


def test_each_test_gets_an_empty_data_folder_that_is_then_removed(project, programs):
    body = """
    def check():
        data = db.send(data="env FAULTBOX_DATA_DIR")
        assert_eq(db.send(data="env LOG"), data + "/log")
        assert_eq(db.send(data="cwd"), data)
        assert_eq([db.send(data=verb) for verb in ("files", "save", "files")], ["0", "ok", "1"])
    test_a = check
    test_b = check
    """
    extra = 'env={"LOG": "${FAULTBOX_DATA_DIR}/log"}, cwd="${FAULTBOX_DATA_DIR}"'
    run = project.run_spec(server(programs, body, extra=extra)).expect(0)
    folders = {run.events("service_started", name)[0]["data_dir"] for name in ("test_a", "test_b")}
    assert len(folders) == 2 and not any(map(os.path.exists, folders))


def test_a_crash_in_the_last_step_is_reported_with_its_last_lines(project, programs):
    body = 'def test_dies():\n    assert_eq(db.send(data="die"), "ok")\n'
    run = project.run_spec(server(programs, body)).expect(2)
    assert run.events("service_exited") == [{"exit_code": "3"}]
    assert "SERVICE_CRASHED" in run.stderr and "out of luck" in run.stderr


def test_a_stranger_cannot_answer_the_healthcheck(project):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        run = project.run_spec(f"""
            db = service("db", "sleep", args=["60"], healthcheck=tcp("127.0.0.1:{port}"))

            def test_quiet():
                assert_never(type="service_exited")
        """)
    assert str(port) in run.expect(2).stderr


def test_a_service_without_interfaces_that_dies_is_reported(project, programs):
    run = project.run_spec(f"""
        worker = service("worker", "{programs.c("life_server")}", args=[0, "die"])

        def test_dies():
            assert_eventually(type="service_exited")
            fail("it is dead")
    """).expect(2)
    assert "exited with status 3" in run.stderr and "out of luck" in run.stderr


def test_vector_clocks_merge_on_steps(project, programs):
    body = 'def test_say():\n    assert_eq(db.send(data="say hello"), "ok")\n'
    spec = server(programs, name="other") + server(
        programs, body, extra="observe=[observe.stdout()]"
    )
    events = project.run_spec(spec).expect(0).test()["events"]
    assert [each["seq"] for each in events] == list(range(1, len(events) + 1))
    clocks = {each["type"]: each["vector_clock"] for each in events}
    sent, said, received = (clocks[type] for type in ("step_send", "stdout", "step_recv"))
    assert said["test"] == sent["test"] < received["test"]
    assert sent.get("db", 0) < said["db"] == received["db"]
    assert "other" not in said


def test_vector_clocks_merge_on_connections_between_services(project, programs):
    body = """
    def test_call():
        trace_start(api, syscalls=["connect"])
        assert_eq(api.send(data="call %d" % db.main.port), "ok")
    """
    spec = server(programs, extra="observe=[observe.stdout()]") + server(programs, body, name="api")
    events = project.run_spec(spec).expect(0).test()["events"]
    (connect,) = (each["vector_clock"] for each in events if each["type"] == "syscall")
    (called,) = (each["vector_clock"] for each in events if each["fields"].get("line") == "called")
    assert called.get("api", 0) >= connect["api"]
