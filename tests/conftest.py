import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Programs, Project

# The same examples in every run, and no clock in any verdict.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# Else the failures that tests provoke would annotate the workflow that runs them.
for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
    os.environ.pop(name, None)

# A shell starts background jobs with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These take longest, so no worker should be left alone with one at the end.
FIRST = ("test_packaging", "starter/", "image/", "attach/", "targets/", "run/", "proxy/", "test_")


def pytest_collection_modifyitems(items):
    def rank(item):
        name = item.nodeid.removeprefix("tests/")
        return next((at for at, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))

    items.sort(key=rank)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def programs():
    with tempfile.TemporaryDirectory(prefix="faultbox-programs-") as folder:
        os.chmod(folder, 0o755)
        yield Programs(folder)
