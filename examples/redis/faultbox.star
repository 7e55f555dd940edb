# What Redis does when the disk under its append-only file fails. Needs redis-server.

def redis_with(appendfsync, port):
    return service(
        appendfsync,
        "redis-server",
        interface("main", "redis", port),
        args = [
            "--bind", "127.0.0.1",
            "--port", str(port),
            "--dir", "${FAULTBOX_DATA_DIR}",
            "--save", "",
            "--appendonly", "yes",
            "--appendfsync", appendfsync,
        ],
        observe = [observe.stdout(decoder = decoder("regex", pattern = "(?P<message>.+)"))],
    )

everysec = redis_with("everysec", 18379)
always = redis_with("always", 18380)

def test_full_disk_stops_writes_but_not_reads():
    def scenario():
        # Redis learns that the disk is full from this write, and acknowledges it all the same.
        assert_eq(everysec.set(key = "first", value = "1").data, {"value": "OK"})

        refused = everysec.set(key = "second", value = "2")
        assert_true(refused.error.startswith("MISCONF"), "a later write must be refused")
        assert_eq(everysec.get(key = "first").data, {"value": "1"})
        assert_eq(everysec.get(key = "second").data, {"value": None})

    fault(everysec, write = deny("ENOSPC", path = "*.aof"), run = scenario)

def test_failed_fsync_ends_the_server():
    def write():
        return always.set(key = "balance", value = "100")

    assert_true(write().ok)
    answer = fault(always, fsync = deny("EIO", path = "*.aof"), run = write)

    assert_true(not answer.ok, "a write that was not synced must not be acknowledged")
    assert_eventually(service = "always", syscall = "fdatasync", decision = "deny(EIO)")
    assert_eventually(service = "always", type = "stdout", where = lambda e: "fsync error" in e.message)
    assert_eventually(service = "always", type = "service_exited", exit_code = "1")
