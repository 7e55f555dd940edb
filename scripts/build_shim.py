"""Compiles faultbox-shim. Both setup.py and the Makefile come here."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "faultbox" / "linux" / "shim"
# Static, so that it also runs inside a container that has another libc or none.
FLAGS = ["-static", "-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
FIX = "On Debian or Ubuntu: apt-get install gcc libc6-dev. Set CC to use another compiler."


def syscall_names(compiler: list[str]) -> str:
    """The macro behind `--syscalls`: the compiler's syscalls, under their own and family names."""
    listing = [*compiler, "-dM", "-E", "-include", "sys/syscall.h", "-x", "c", os.devnull]
    macros = subprocess.run(listing, capture_output=True, text=True).stdout
    known = sorted(re.findall(r"#define SYS_(\w+) ", macros))
    families = runpy.run_path(str(SOURCES.parents[1] / "model" / "families.py"))["FAMILIES"]
    pairs = [(name, name) for name in known]
    pairs += [(name, call) for name, calls in families.items() for call in calls if call in known]
    return "-DSYSCALL_NAMES=" + ",".join(f'{{"{name}",SYS_{call}}}' for name, call in pairs)


def build_shim(output: Path) -> None:
    if sys.platform != "linux":
        sys.exit("error: Faultbox runs on Linux only.")
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    output.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that a run under way never starts half a program.
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    sources = map(str, sorted(SOURCES.glob("*.c")))
    try:
        names = syscall_names(compiler)
        status = subprocess.call([*compiler, *FLAGS, names, "-o", str(partial), *sources])
    except OSError as error:
        sys.exit(
            f'error: Faultbox needs a C compiler, but "{compiler[0]}": {error.strerror}.\n{FIX}'
        )
    if status != 0:
        sys.exit(f"error: faultbox-shim did not compile. It needs a static C library.\n{FIX}")
    partial.chmod(0o755)
    partial.replace(output)


if __name__ == "__main__":
    build_shim(Path(sys.argv[1]))
