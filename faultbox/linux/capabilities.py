"""Which privileges this process holds."""

import re
from pathlib import Path

_BITS = {
    "CAP_NET_ADMIN": 12,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}


def has(name: str) -> bool:
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(effective and int(effective[1], 16) >> _BITS[name] & 1)
