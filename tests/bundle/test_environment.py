import hashlib

from faultbox.bundle.environment import describe_run, differences
from tests.bundle.runs import make_suite, put


def test_a_changed_program_or_platform_is_a_difference(tmp_path):
    suite, programs = make_suite(tmp_path), {"db": put(tmp_path / "db", b"one")}
    recorded = describe_run(suite, programs)
    assert recorded["programs"]["db"]["sha256"] == hashlib.sha256(b"one").hexdigest()
    assert differences(recorded, describe_run(suite, {"db": put(tmp_path / "moved", b"one")})) == []
    put(tmp_path / "db", b"two")
    kernel, program = differences(recorded | {"kernel": "2.6.32"}, describe_run(suite, programs))
    assert "2.6.32" in kernel
    assert '"db"' in program


def test_what_was_not_recorded_is_no_difference(tmp_path):
    current = describe_run(make_suite(tmp_path), {"db": put(tmp_path / "db")})
    for recorded in ({}, {"programs": 3}, {"programs": {"db": None}}):
        assert differences(recorded, current) == []
