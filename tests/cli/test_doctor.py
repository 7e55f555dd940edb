import os
import re
import subprocess

from faultbox.linux import capabilities
from tests.harness import FAULTBOX
from tests.support import need_program


def test_doctor_tries_a_real_fault(project):
    report = project.faultbox("doctor").expect(0).stdout
    assert re.search(r"^syscall faults +ok ", report, re.M) and "missing" not in report
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    assert re.search(rf"^signals +{'ok' if release >= (5, 19) else 'limited'} ", report, re.M)


def test_doctor_names_the_fix_for_a_missing_capability():
    drop = []
    if capabilities.has("CAP_SYS_ADMIN"):
        drop = [need_program("setpriv"), "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    report = subprocess.check_output([*drop, *FAULTBOX, "doctor"], text=True, timeout=60)
    assert re.search(r"^isolation +limited ", report, re.M) and "--cap-add SYS_ADMIN" in report


def test_doctor_fails_where_faults_cannot_work(project):
    # The kernel allows one seccomp listener in a chain of filters, and `run` has taken it.
    run = project.faultbox("run", "--fault", "fsync=EIO", "--", *FAULTBOX, "doctor").expect(1)
    assert re.search(r"^syscall faults +missing ", run.stdout, re.M)
