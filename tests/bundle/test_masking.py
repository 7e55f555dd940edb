import io
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faultbox.bundle.masking import MASK, Masker
from faultbox.bundle.reader import Bundle
from faultbox.model.results import Assertion, Outcome, Verdict
from tests.bundle.runs import make_suite, make_test, write

SECRET = 'Zq9"x\\é/<kWv'


def contents(path):
    bundle = Bundle.open(path)
    return {member.name: b"".join(bundle.content(member.name)) for member in bundle.members()}


def leaky_run(tmp_path, **options):
    suite = make_suite(tmp_path / "project", env={"DB_PASSWORD": SECRET})
    suite.getenv["DB_URL"] = "redis://me:kWv@db/0"
    test = make_test(
        tmp_path,
        verdict=Verdict(Outcome.FAILED, SECRET, assertion=Assertion("f", SECRET, SECRET, SECRET)),
        events=[{"line": json.dumps(SECRET)}, {SECRET: "x"}, {"url": "a://b:kWv@c"}],
        log=b"\xff" * (2**20 - 4) + SECRET.encode() + b"\r\n",
        choices={f"write {SECRET}": [1]},
    )
    return contents(write(tmp_path, suite, [test], **options).path)


def test_no_member_holds_a_secret_and_json_stays_valid(tmp_path):
    members = leaky_run(tmp_path)
    assert [name for name, content in members.items() if b"kWv" in content] == []
    assert json.loads(members["trace.json"])["tests"][0]["reason"] == MASK
    assert json.loads(members["env.json"])["services"]["db"]["env"] == {"DB_PASSWORD": MASK}
    assert members["services/test_a/db.stdout"].endswith(b"\xff[masked]\r\n")


def test_masking_can_be_turned_off(tmp_path):
    assert MASK.encode() not in b"".join(leaky_run(tmp_path, redact=False).values())


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text(min_size=6, max_size=30))
def test_every_spelling_is_masked_and_seen_by_the_quick_test(middle):
    secret = f"Z{middle}Z"
    masker = Masker([secret])
    nested = json.dumps(json.dumps(secret)[1:-1])[1:-1]
    for spelling in (secret, json.dumps(secret)[1:-1], nested, quote(secret), repr(secret)[1:-1]):
        assert masker.text(f"a {spelling} b") == f"a {MASK} b"
        assert masker.may_change(json.dumps([spelling], ensure_ascii=False).encode())


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgres://me:p@ss@db:5432/x", "postgres://me:[masked]@db:5432/x"),
        ("redis://:pw@db", "redis://:[masked]@db"),
        (r'{"u":"amqp:\/\/a:b@c"}', r'{"u":"amqp:\/\/a:[masked]@c"}'),
        ("http://db:80/a@b", "http://db:80/a@b"),
        ('["http://db:80","a@b"]', '["http://db:80","a@b"]'),
    ],
)
def test_url_passwords(text, masked):
    assert Masker().text(text) == masked


def test_only_long_values_of_secret_looking_names_are_masked(tmp_path):
    hidden = {"PGPASSWORD": "value-01", "aws_access_key": "value-02", "MYSQL_PWD": "value-03"}
    shown = {"PWD": "value-04", "AUTHOR": "value-05", "KEYSPACE": "value-06", "TOKEN": "1234567"}
    key = {"TLS_KEY": "first line\nsecond line"}
    masker = Masker.for_suite(make_suite(tmp_path, env=hidden | shown | key))
    assert masker.values([*hidden.values(), "second line"]) == [MASK] * 4
    assert masker.values(shown) == shown


def test_a_password_equal_to_a_name_keeps_the_bundle_replayable(tmp_path):
    suite = make_suite(tmp_path / "faultbox", env={"PASSWORD": "faultbox"})
    suite.files[suite.path] = b'env = {"PASSWORD": "faultbox"}'
    test = make_test(tmp_path, "test_faultbox", choices={"faultbox write": [1]})
    written = write(tmp_path, suite, [test])
    assert [warning.split()[0] for warning in written.warnings] == ["spec/faultbox.star"]
    bundle = Bundle.open(written.path)
    bundle.check_replayable()
    assert bundle.recorded_tests()["test_faultbox"].choices == test.choices
    spec = io.BytesIO()
    bundle.copy_member("spec/faultbox.star", spec)
    assert spec.getvalue() == suite.files[suite.path]
