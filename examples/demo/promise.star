# The ledger's promise, with no fault in it. A sweep brings the faults.
#
#   faultbox sweep promise.star --test promise                           finds the bug
#   LEDGER=ledger_fixed.py faultbox sweep promise.star --test promise    finds nothing

load("./faultbox.star", "ledger", "pay_rent")

def test_promise():
    trace_start(ledger, syscalls = ["fsync"])

    # The ledger may refuse, as long as it says so.
    acknowledged = pay_rent().status == 201
    if acknowledged:
        synced = events(service = "ledger", syscall = "fsync", path = "*.log", decision = "allow")
        assert_true(synced, "the ledger acknowledged an entry that was never synced")

    listing = ledger.get(path = "/entries")
    if listing.status == 200:
        assert_eq(listing.data, ["rent -900"] if acknowledged else [])
