"""The Compose example with protocol faults, run as its readers would run it."""

from tests.image.test_compose import stack_of


def test_the_api_survives_faults_in_postgres_and_redis(tmp_path):
    with stack_of("postgres", tmp_path) as stack:
        done = stack.compose("run", "--rm", "faultbox")
        assert done.code == 0, done.stdout + done.stderr
        assert "3 passed, 0 failed" in done.stdout + done.stderr
        assert set(stack.running()) == {"api", "db", "redis"}
