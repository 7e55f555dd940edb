# A bug that only a fault shows.
#
#   faultbox test                           finds it
#   LEDGER=ledger_fixed.py faultbox test    passes

PORT = 18080

ledger = service(
    "ledger",
    "python3",
    interface("api", "http", PORT),
    args = [getenv("LEDGER", default = "ledger.py"), str(PORT), "${FAULTBOX_DATA_DIR}/ledger.log"],
)

def pay_rent():
    return ledger.post(path = "/entries", body = "rent -900")

def test_entry_is_stored():
    assert_eq(pay_rent().status, 201)
    assert_eq(ledger.get(path = "/entries").data, ["rent -900"])

def test_failed_fsync_is_not_acknowledged():
    answer = fault(ledger, fsync = deny("EIO", path = "*.log"), run = pay_rent)
    assert_eq(answer.status, 503, "the ledger acknowledged an entry whose fsync failed")
    assert_eq(ledger.get(path = "/entries").data, [])
