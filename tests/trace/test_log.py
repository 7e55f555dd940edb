from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from faultbox.model.errors import OutputError
from faultbox.trace.log import EventLog, read_events


@pytest.fixture
def log(tmp_path):
    log = EventLog(tmp_path / "events")
    yield log
    log.close()


def test_reads_from_any_point_in_any_order(log):
    for count, after in enumerate([0, 1, 0, 3, 5, 9, 2], 1):
        log.emit("note", "a", {"text": "é\n"})
        assert [event.seq for event in log.read(after)] == list(range(after + 1, count + 1))
    assert [event.fields for event in log.read()] == [{"text": "é\n"}] * 7


def test_vector_clocks(log):
    log.emit("note", "a", {})
    log.emit("note", "b", {})
    log.emit("note", "b", {}, after=["a"])
    log.link("b", "c")
    log.emit("note", "b", {})
    log.emit("note", "c", {})
    assert [event.vector_clock for event in log.read()] == [
        {"a": 1},
        {"b": 1},
        {"a": 1, "b": 2},
        {"a": 1, "b": 3},
        {"a": 1, "b": 2, "c": 1},
    ]


def test_threads_lose_nothing(log):
    def emit(service):
        for _ in range(2000):
            log.emit("note", service, {"text": "x" * 50})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(emit, "abcd"))
    assert [event.seq for event in log.read()] == list(range(1, 8001))


def test_a_cut_last_line_is_left_out(log):
    log.emit("whole", "a", {})
    log.emit("cut", "a", {})
    log.close()
    log.path.write_bytes(log.path.read_bytes()[:-3])
    assert [event.type for event in read_events(log.path)] == ["whole"]


def test_a_full_disk_is_an_error():
    log = EventLog(Path("/dev/full"))
    log.emit("note", "a", {})
    for action in (log.read, log.close):
        with pytest.raises(OutputError, match="No space left"):
            action()
