import os

from faultbox.bundle import limits
from faultbox.bundle.reader import Bundle
from faultbox.bundle.snapshot import Snapshot
from tests.bundle.runs import make_suite, put, write


def spec_files(written):
    names = (member.name for member in Bundle.open(written.path).members())
    return {name.removeprefix("spec/") for name in names if name.startswith("spec/")}


def test_named_files_travel_as_they_were_before_the_tests(tmp_path):
    tree = tmp_path / "my café"
    home = tree / "specs"
    program = put(tree / "bin/db", b"program", 0o755)
    for name in ("db.conf", "../up.conf", "data/a/b.sql", "work/state", "unnamed", "../other"):
        put(home / name, b"before")
    (home / "work/empty").mkdir()
    outside = put(tmp_path / "outside.conf")
    suite = make_suite(
        home,
        program,
        words=["../bin/db"],
        args=("db.conf", "--more=../up.conf", str(outside), "", ".", "x" * 5000, "a\0b"),
        files=("data/**/*.sql",),
        cwd=str(home / "work"),
    )
    snapshot = Snapshot.take(suite, tmp_path / "scratch")
    put(home / "work/state", b"after")
    suite.files[tree / "lib/late.star"] = b"loaded while the tests ran"
    written = write(tmp_path, suite, snapshot=snapshot)
    assert written.warnings == []
    assert spec_files(written) == {
        *("bin/db", "up.conf", "lib/late.star", "specs/faultbox.star", "specs/db.conf"),
        *("specs/data/a/b.sql", "specs/work/state"),
    }
    bundle, out = Bundle.open(written.path), tmp_path / "out"
    bundle.extract(out, "spec/")
    assert os.listdir(out) == ["spec"]
    assert bundle.spec_path(out) == out / "spec/specs/faultbox.star"
    relocate = bundle.relocator(out)
    assert relocate(program) == out / "spec/bin/db"
    assert os.access(relocate(program), os.X_OK)
    assert relocate(home / "work/state").read_bytes() == b"before"
    assert (out / "spec/specs/work/empty").is_dir()
    assert [relocate(path) for path in (outside, tree / "other")] == [outside, tree / "other"]


def test_a_working_folder_outside_the_tree_is_left_alone(tmp_path):
    elsewhere = put(tmp_path / "elsewhere/private").parent
    suite = make_suite(tmp_path / "project", cwd=str(elsewhere), args=("private", "."))
    assert spec_files(write(tmp_path, suite)) == {"faultbox.star"}


def test_what_is_left_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SNAPSHOT_BYTES", 10)
    home = tmp_path / "project"
    put(home / "work/small")
    put(home / "work/huge", bytes(11))
    put(home / "env/pyvenv.cfg")
    (home / "work/link").symlink_to(put(tmp_path / "private"))
    python = put(home / "env/bin/python")
    written = write(tmp_path, make_suite(home, python, cwd=str(home / "work"), files=("*.sql",)))
    assert spec_files(written) == {"faultbox.star", "work/small"}
    for name, warning in zip(("python", "*.sql", "huge", "link"), written.warnings, strict=True):
        assert name in warning


def test_a_folder_name_that_is_not_utf8(tmp_path):
    home = tmp_path / os.fsdecode(b"caf\xe9")
    data = put(home / os.fsdecode(b"\xff.conf"))
    bundle = Bundle.open(write(tmp_path, make_suite(home, files=("*.conf",))).path)
    bundle.extract(tmp_path / "out")
    assert bundle.relocator(tmp_path / "out")(data) == tmp_path / "out/spec" / data.name
