"""The shim cross-compiles for arm64. Nothing here runs it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

COMPILER = "aarch64-linux-gnu-gcc"
EM_AARCH64 = 183


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"{COMPILER} is optional, in CI too")
def test_the_shim_compiles_for_arm64(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "build_shim.py", tmp_path / "shim"]
    subprocess.run(command, check=True, env={**os.environ, "CC": COMPILER})
    header = (tmp_path / "shim").read_bytes()[:20]
    assert header[:4] == b"\x7fELF" and int.from_bytes(header[18:], "little") == EM_AARCH64
