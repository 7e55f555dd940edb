"""Tells Go's standard library from a user's code."""

# Folders that are no package themselves are spelt out, as a user's module may share their name.
_PACKAGES = """
    archive/tar archive/zip arena bufio bytes cmp compress container/heap container/list
    container/ring context crypto database/sql debug embed encoding errors expvar flag fmt go hash
    html image index/suffixarray internal io iter log maps math mime net os path plugin reflect
    regexp runtime simd slices sort strconv strings structs sync syscall testing text/scanner
    text/tabwriter text/template time unicode unique unsafe uuid vendor weak
"""
_FOLDERS = tuple(f"{package}/" for package in _PACKAGES.split())


def in_library(function: str, file: str, library_folder: str) -> bool:
    """`library_folder` is GOROOT/src/ as the program records it; empty after -trimpath."""
    if "/" not in file or file.startswith("./"):
        # Generated code has no folder, so its package decides.
        parent, slash, last = function.partition("[")[0].rpartition("/")
        return f"{parent}{slash}{last.partition('.')[0]}/".startswith(_FOLDERS)
    if library_folder:
        return file.startswith(library_folder)
    # Only a module's folder carries a version.
    return file.startswith(_FOLDERS) and "@" not in file
