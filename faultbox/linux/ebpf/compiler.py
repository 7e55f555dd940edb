"""A program of its own: reads macro values as JSON, compiles bpf/, and writes a `Bytecode`."""

import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import msgspec

from faultbox.linux import syscalls
from faultbox.linux.ebpf import kernel
from faultbox.linux.ebpf.btf import KernelTypes
from faultbox.linux.ebpf.bytecode import BTF, SOURCES, Bytecode

_SYSTEM_PACKAGES = "/usr/lib/python3/dist-packages"
_STRUCTS = """task_struct pid_namespace pid upid ns_common files_struct fdtable file inode socket
    sock_common fs_struct path vfsmount mount dentry qstr mm_struct signal_struct"""
# Positions in struct pt_regs: five arguments, then ip, sp, the frame pointer and the link register.
_REGISTERS = {
    "x86_64": (21, "{{w[14], w[13], w[12], w[7], w[9]}, w[16], w[19], w[4], 0}"),
    "aarch64": (35, "{{w[34], w[1], w[2], w[3], w[4]}, w[32], w[31], w[29], w[30]}"),
}
_CALL_HELPER, _CALL_KERNEL_FUNCTION = b"\x85\0\0\0", b"\x85\x20\0\0"
_CAST_CALL = 0x7FFF0000
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
# All that bcc's own preamble takes from kernel headers.
_STUB_HEADERS = {
    "linux/kconfig.h": "#define CONFIG_BPF_SYSCALL 1",
    "linux/version.h": "#define LINUX_VERSION_CODE 0x60000\n"
    "#define KERNEL_VERSION(a, b, c) ((a) << 16 | (b) << 8 | (c))",
    "asm/page.h": f"#define PAGE_SIZE {os.sysconf('SC_PAGE_SIZE')}",
    "linux/types.h": "#pragma once\n"
    + "".join(
        f"typedef unsigned {name} u{bits}, __u{bits}, __be{bits}, uint{bits}_t;\n"
        f"typedef signed {name} s{bits}, __s{bits};\n"
        for bits, name in _INTEGERS.items()
    )
    + "typedef unsigned long size_t, uintptr_t; typedef _Bool bool; typedef u32 __wsum;\n"
    "#define __aligned_u64 __u64 __attribute__((aligned(8)))\n"
    "#define __always_inline inline __attribute__((always_inline))",
    **dict.fromkeys(("linux/bpf_common.h", "linux/log2.h"), ""),
    **{f"uapi/linux/{name}.h": "" for name in ("bpf", "if_packet", "if_ether", "ptrace")},
}


def main() -> None:
    bcc = _import_bcc()
    source = _with_includes((SOURCES / "watch.c").read_text())
    types = KernelTypes(BTF.read_bytes())
    defines = msgspec.json.decode(sys.stdin.buffer.read()) | _machine_defines(source, types)
    cast, word = types.function_id("bpf_rdonly_cast"), types.struct_id("timespec64")
    if defines["DIRECT_READS"] and cast and word:
        defines |= {"CAST_CALL": _CAST_CALL, "WORD_STRUCT": word}
    text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + source
    with tempfile.TemporaryDirectory() as folder:
        for name, content in _STUB_HEADERS.items():
            header = Path(folder, "include", name)
            header.parent.mkdir(parents=True, exist_ok=True)
            header.write_text(content + "\n")
        os.environ["BCC_KERNEL_SOURCE"] = folder
        module = bcc.BPF(text=text.encode(), cflags=["-Wall", "-Werror", "-Wno-unused"])
    maps = {
        name: kernel.shape_of(bcc.lib.bpf_table_fd(module.module, name.encode()))
        for name in re.findall(r"^BPF_\w+\((\w+)", source, re.MULTILINE)
    }
    programs = {
        tracepoint: _with_casts(module.dump_func(f"on_{tracepoint}".encode()), cast or 0)
        for tracepoint in re.findall(r"^int on_(\w+)\(", source, re.MULTILINE)
    }
    sys.stdout.buffer.write(msgspec.json.encode(Bytecode(maps, programs)))


def _import_bcc() -> ModuleType:
    """From the system, since the package of that name on the Python index is something else."""
    sys.path.insert(0, _SYSTEM_PACKAGES)
    try:
        bcc = importlib.import_module("bcc")
    except (ImportError, OSError):
        bcc = None
    if bcc is None or not hasattr(bcc, "BPF"):
        sys.exit("bcc is not installed (apt-get install python3-bpfcc)")
    return bcc


def _with_includes(source: str) -> str:
    """bcc rewrites map calls in the main file only."""
    return re.sub(r'#include "(.+)"', lambda found: (SOURCES / found[1]).read_text(), source)


def _with_casts(program: bytes, cast: int) -> bytes:
    """bcc can call only helpers, so a made-up one stands in for that kernel function."""
    stand_in = _CALL_HELPER + _CAST_CALL.to_bytes(4, sys.byteorder)
    real = _CALL_KERNEL_FUNCTION + cast.to_bytes(4, sys.byteorder)
    instructions = (program[start : start + 8] for start in range(0, len(program), 8))
    return b"".join(real if each == stand_in else each for each in instructions)


def _machine_defines(source: str, types: KernelTypes) -> dict[str, object]:
    machine = os.uname().machine
    if machine not in _REGISTERS:
        sys.exit(f"the programs do not know the registers of {machine}")
    count, layout = _REGISTERS[machine]
    defines: dict[str, object] = {f"ARCH_{machine}": 1, "REGISTER_COUNT": count}
    defines["REGISTERS(w)"] = layout
    for absent, name in enumerate(sorted(set(re.findall(r"\bNR_(\w+)", source))), 0x10000):
        defines[f"NR_{name}"] = syscalls.numbers().get(name, absent)
    for struct, member in re.findall(rf"OFFSET_({'|'.join(_STRUCTS.split())})_(\w+)", source):
        offset = types.offset(struct, member)
        # A kernel without IPv6 has neither this member nor sockets that would need it.
        if offset is None and member != "skc_v6_daddr":
            sys.exit(f"this kernel's struct {struct} has no member {member}")
        defines[f"OFFSET_{struct}_{member}"] = offset or 0
    return defines


if __name__ == "__main__":
    main()
