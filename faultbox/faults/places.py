"""Names for files that stay the same from run to run."""

import re
from dataclasses import dataclass

_ANONYMOUS = re.compile(r"(socket|pipe):\[\d+\]")
_PROCESS_FOLDER = re.compile(r"^/proc/\d+(/task/\d+)?")
# Such names hold a pid or random letters, and would make a new decision point in every run.
_TEMPORARY_NAME = re.compile(r"(?<![a-z])(?:tmp|temp(?![a-z]))|^#\d+$", re.IGNORECASE)


@dataclass(frozen=True)
class Places:
    """The folders of one service in one run, all with links resolved."""

    data: str
    spec: str
    cwd: str
    temporary: str

    def stable_name(self, path: str) -> str:
        if anonymous := _ANONYMOUS.fullmatch(path):
            return anonymous[1]
        for name, folder in (("$DATA", self.data), ("$SPEC", self.spec)):
            if is_inside(path, folder):
                parts = path[len(folder) :].split("/")
                return name + "/".join("$TEMP" if _TEMPORARY_NAME.search(p) else p for p in parts)
        if is_inside(path, self.temporary):
            return "$TEMP"
        return _PROCESS_FOLDER.sub("/proc/self", path)


def is_inside(path: str, folder: str) -> bool:
    return bool(folder) and (path == folder or path.startswith(folder.rstrip("/") + "/"))
