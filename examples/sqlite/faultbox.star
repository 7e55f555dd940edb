# SQLite reports a failing disk, rolls the transaction back and stays whole.

PORT = 18110

SQLITE_FULL = 13
SQLITE_IOERR_WRITE = 778
SQLITE_IOERR_FSYNC = 1034

notes = service(
    "notes",
    "python3",
    interface("api", "http", PORT),
    args = ["notes.py", str(PORT), "${FAULTBOX_DATA_DIR}/notes.db"],
)

def add(text):
    return notes.post(path = "/notes", body = text)

def check_insert_fails(code, **rules):
    assert_eq(add("before").status, 200)

    answer = fault(notes, run = lambda: add("during"), **rules)
    assert_eq(answer.status, 500)
    assert_eq(answer.data["code"], code)

    assert_eq(add("after").status, 200)
    assert_eq(notes.get(path = "/notes").data, ["before", "after"])
    assert_eq(notes.get(path = "/integrity").data, ["ok"])

# "*.db" spares the journal, so each fault lands in the middle of the commit.

def test_full_disk():
    check_insert_fails(SQLITE_FULL, pwrite64 = deny("ENOSPC", path = "*.db"))

def test_failed_write():
    check_insert_fails(SQLITE_IOERR_WRITE, pwrite64 = deny("EIO", path = "*.db"))

# The fsync family includes fdatasync, which is what SQLite calls.
def test_failed_sync():
    check_insert_fails(SQLITE_IOERR_FSYNC, fsync = deny("EIO", path = "*.db"))
