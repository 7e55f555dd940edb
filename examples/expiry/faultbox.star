# A key that should live for a day expires without the wait. Needs redis-server.

determinism(level = "L1")

cache = service(
    "cache",
    "redis-server",
    interface("main", "redis", 18391),
    args = ["--bind", "127.0.0.1", "--port", "18391", "--dir", "${FAULTBOX_DATA_DIR}", "--save", ""],
    clock = clock(start = "2030-01-01T00:00:00Z"),
    rand = "seeded",
)

def test_a_session_expires_after_a_day():
    assert_true(cache.command(cmd = "SET", args = ["session", "ada", "EX", "86400"]).ok)

    advance_clock(cache, "23h")
    assert_eq(cache.get(key = "session").data, {"value": "ada"})

    advance_clock(cache, "1h1s")
    assert_eq(cache.get(key = "session").data, {"value": None})
