"""A listing on stdout."""

from collections.abc import Sequence

from tabulate import tabulate

from faultbox.report.terminal import printable, say


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str = "") -> None:
    if rows:
        cells = [[printable(cell) for cell in row] for row in rows]
        print(tabulate(cells, headers, tablefmt="plain", disable_numparse=True))
    else:
        say(if_empty)
