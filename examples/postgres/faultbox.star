# What PostgreSQL does when the disk under its write-ahead log fails. Needs PostgreSQL's server.

determinism(allow = ["clock", "rand"])

# Debian keeps the server's programs off PATH.
BIN = getenv("POSTGRES_BIN", "/usr/lib/postgresql/15/bin")

db = service(
    "db",
    "sh",
    interface("main", "postgres", 18432),
    args = [
        "-ec",
        '"$0/initdb" --no-sync --no-locale -U postgres -A trust; exec "$0/postgres" "$@"',
        BIN,
        "-h", "127.0.0.1",
        "-p", "18432",
        "-k", "",
    ],
    env = {"PGDATA": "${FAULTBOX_DATA_DIR}/data"},
    cwd = "${FAULTBOX_DATA_DIR}",
    # PostgreSQL refuses to run as root. If you are not root, name yourself.
    user = getenv("POSTGRES_RUN_AS", "postgres"),
    healthcheck = ready(timeout = "60s"),
    observe = [observe.stderr()],
)

def rows_after_recovery():
    for _ in range(200):
        answer = db.query(sql = "SELECT amount FROM payments")
        if answer.ok:
            return answer.data
        sleep("100ms")
    fail("the server did not recover")

def test_failed_wal_sync_panics_and_the_unacknowledged_row_survives():
    assert_true(db.exec(sql = "CREATE TABLE payments (amount int)").ok)

    def pay():
        return db.exec(sql = "INSERT INTO payments VALUES (100)")

    answer = fault(db, fdatasync = deny("EIO", path = "*/pg_wal/*", nth = 1), run = pay)

    assert_true(not answer.ok, "a commit that was not synced must not be acknowledged")
    assert_eventually(service = "db", type = "stderr", line = "*PANIC:*could not fdatasync*")
    assert_eventually(service = "db", type = "stderr", line = "*automatic recovery in progress*", timeout = "20s")

    # The commit record was written before the sync failed. A client that retries pays twice.
    assert_eq(rows_after_recovery(), [{"amount": 100}])
