"""The shim cross-compiles for arm64. Nothing here runs it."""

import os
import subprocess
import sys

from tests.support import ROOT, need_program

COMPILER = "aarch64-linux-gnu-gcc"
EM_AARCH64 = 183


def test_the_shim_compiles_for_arm64(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "build_shim.py", tmp_path / "shim"]
    subprocess.run(command, check=True, env={**os.environ, "CC": need_program(COMPILER)})
    header = (tmp_path / "shim").read_bytes()[:20]
    assert header[:4] == b"\x7fELF" and int.from_bytes(header[18:], "little") == EM_AARCH64
