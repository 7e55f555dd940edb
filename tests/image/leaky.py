"""A spec with a fault and a vDSO leak, and what a run of it must show."""

import shutil

from tests.support import ROOT

# Python reads the clock through the vDSO for each answer's Date header.
SPEC = """
determinism(level = "L1")

ledger = service(
    "ledger",
    "python3",
    interface("api", "http", 8080),
    args = ["ledger_fixed.py", "8080", "${FAULTBOX_DATA_DIR}/ledger.log"],
)

def test_fault_and_leak():
    def pay():
        return ledger.post(path = "/entries", body = "rent")

    assert_eq(fault(ledger, fsync = deny("EIO", path = "*.log"), run = pay).status, 503)
"""


def write_spec(folder):
    (folder / "faultbox.star").write_text(SPEC)
    shutil.copy(ROOT / "examples" / "demo" / "ledger_fixed.py", folder)
    return folder


def check_fault_and_leak(run):
    test = run.expect(2).test()
    assert [fault["hits"] for fault in test["faults"]] == [1]
    assert 'clock: "ledger" read the wall clock' in run.stderr
    assert "strict_determinism_violation" in run.stdout
