import gzip
import os
import tarfile

import pytest
import zstandard

from faultbox.bundle import limits
from faultbox.bundle.reader import Bundle
from faultbox.model.errors import BundleError, OutputError
from tests.bundle.runs import hand_made, manifest, put, tar_bytes, write


def special(name, kind):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, "elsewhere"
    return header


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_a_cut_at_any_byte_is_noticed(tmp_path, compression):
    path = write(tmp_path, compression=compression).path
    for length in reversed(range(1, path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(BundleError, match="is cut short"):
            Bundle.open(path)


def unpacked(content, compression):
    if compression == "gzip":
        return gzip.decompress(content)
    return zstandard.ZstdDecompressor().decompressobj().decompress(content)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_a_changed_byte_is_noticed(tmp_path, compression):
    whole = write(tmp_path, compression=compression).path.read_bytes()
    for place in range(20, len(whole), 13):
        changed = whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]
        try:
            Bundle.open(put(tmp_path / "changed.fb", changed))
        except BundleError:
            continue
        # Now and then a change only points a back-reference at other bytes that are the same.
        assert unpacked(changed, compression) == unpacked(whole, compression)


@pytest.mark.parametrize("length", [600, 1024, 1100, 1540, 2048])
def test_a_cut_tar_in_a_whole_gzip_is_noticed(tmp_path, length):
    cut = tar_bytes(manifest(), ("trace.json", b"x" * 100))[:length]
    with pytest.raises(BundleError, match="cut short"):
        Bundle.open(put(tmp_path / "a.fb", gzip.compress(cut)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04 a zip", "neither a gzip nor a zstd"),
        (gzip.compress(b"text" * 999), "holds no tar"),
        (gzip.compress(tar_bytes(("a", b""))), "has no manifest.json"),
        (gzip.compress(tar_bytes(("manifest.json", b"{"))), "is not JSON"),
        (gzip.compress(tar_bytes(("manifest.json", b"[]"))), "not a JSON object"),
        (gzip.compress(tar_bytes(("manifest.json", b"{}"))), "no schema_version"),
        (gzip.compress(tar_bytes(manifest(schema_version=2, tests=1))), "schema_version 2"),
        (gzip.compress(tar_bytes(manifest(seed="x"))), r"invalid manifest.*\$.seed"),
        (gzip.compress(tar_bytes(manifest(seed=None))), "missing required field `seed`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_wrong_file_has_its_message(tmp_path, content, message):
    with pytest.raises(BundleError, match=message):
        Bundle.open(put(tmp_path / "a.fb", content))


def test_a_missing_file_and_a_foreign_folder(tmp_path):
    with pytest.raises(BundleError, match="does not exist"):
        Bundle.open(tmp_path / "a.fb")
    with pytest.raises(BundleError, match="has no manifest.json"):
        Bundle.open(tmp_path)


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("../outside", b""), "leads outside"),
        (("spec/../../outside", b""), "leads outside"),
        (("/outside", b""), "leads outside"),
        (("a/" * 99 + "b", b""), "too long"),
        (("a" * 99_999, b""), "header is too large"),
        (("./manifest.json", b"{}"), "twice"),
        (special("spec", tarfile.SYMTYPE), "link or a special"),
        (special("spec", tarfile.LNKTYPE), "link or a special"),
        (special("spec", tarfile.FIFOTYPE), "link or a special"),
    ],
)
def test_unsafe_members_are_refused(tmp_path, member, message):
    with pytest.raises(BundleError, match=message):
        Bundle.open(hand_made(tmp_path, manifest(), member))


@pytest.mark.parametrize(
    ("limit", "value"), [("UNPACKED_BYTES", 5000), ("MEMBERS", 1), ("DOCUMENT_BYTES", 10)]
)
def test_limits(tmp_path, monkeypatch, limit, value):
    path = hand_made(tmp_path, manifest(), ("big", bytes(9000)))
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BundleError, match="is refused"):
        Bundle.open(path)


def test_extraction_follows_no_link_and_replaces_no_file(tmp_path):
    bundle = Bundle.open(write(tmp_path).path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/spec").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OutputError, match="out/spec"):
        bundle.extract(tmp_path / "out")
    assert os.listdir(tmp_path / "elsewhere") == []
    with pytest.raises(BundleError, match="link or a special"):
        Bundle.open(tmp_path / "out")
    mine = put(tmp_path / "used/replay.sh", b"mine")
    with pytest.raises(OutputError, match="replay.sh is already there"):
        bundle.extract(mine.parent)
    assert (os.listdir(mine.parent), mine.read_bytes()) == (["replay.sh"], b"mine")


def test_extraction_drops_setuid(tmp_path):
    header = tarfile.TarInfo("spec/tool")
    header.mode = 0o6755
    Bundle.open(hand_made(tmp_path, manifest(), header)).extract(tmp_path / "out")
    assert (tmp_path / "out/spec/tool").stat().st_mode & 0o7777 == 0o755


def test_version_rules(tmp_path):
    def opened(**changes):
        return Bundle.open(hand_made(tmp_path, manifest(**changes), ("spec/a.star", b"")))

    assert opened().version_warning() is None
    minor, major = opened(faultbox_version="0.99.1"), opened(faultbox_version="1.0.0")
    assert "0.99.1" in minor.version_warning()
    assert "1.0.0" in major.version_warning()
    minor.check_replayable()
    with pytest.raises(BundleError, match="another major version"):
        major.check_replayable()
    for spec_root in ("../manifest.json", "/a.star", "b.star"):
        with pytest.raises(BundleError, match="leads outside|does not hold its spec"):
            opened(spec_root=spec_root).check_replayable()


@pytest.mark.parametrize("trace", [b"", b'{"tests": [{"na', b'{"tests": [{"events": [1]}]}', b"[]"])
def test_a_broken_trace_is_a_bundle_error(tmp_path, trace):
    rows = [{"name": "test_a", "outcome": "failed"}]
    bundle = Bundle.open(hand_made(tmp_path, manifest(tests=rows), ("trace.json", trace)))
    with pytest.raises(BundleError, match="trace"):
        bundle.recorded_tests()
    with pytest.raises(BundleError, match="trace"):
        list(bundle.events("test_a"))
