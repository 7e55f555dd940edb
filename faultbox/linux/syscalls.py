"""Syscall names and numbers on this architecture."""

from functools import cache
from types import ModuleType

from faultbox.model.errors import InjectionError

# Calls newer than the libseccomp of long-lived distributions. Every architecture shares these.
_RECENT = {
    "cachestat": 451,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "statmount": 457,
    "listmount": 458,
    "lsm_get_self_attr": 459,
    "lsm_set_self_attr": 460,
    "lsm_list_modules": 461,
    "mseal": 462,
    "setxattrat": 463,
    "getxattrat": 464,
    "listxattrat": 465,
    "removexattrat": 466,
}
NUMBER_LIMIT = 512


@cache
def libseccomp() -> ModuleType:
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        raise InjectionError(
            f"libseccomp cannot be loaded: {error}",
            "Install it: apt-get install libseccomp2",
        ) from error
    module: ModuleType = pyseccomp
    return module


@cache
def numbers() -> dict[str, int]:
    seccomp = libseccomp()
    known = dict(_RECENT)
    for number in range(NUMBER_LIMIT):
        try:
            known[seccomp.resolve_syscall(seccomp.Arch.NATIVE, number).decode()] = number
        except ValueError:
            continue
    return known


@cache
def names() -> dict[int, str]:
    return {number: name for name, number in numbers().items()}
