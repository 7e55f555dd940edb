"""python bench [NAME...]: measures every goal, or those of some files, and prints one table."""

import os
import sys
import tempfile
from pathlib import Path

import clock
import interception
import jobs
import monitor
import overhead
import proxy_http
import proxy_redis
import scale
import watching
from kit.figures import Figure, table

ROUNDS = int(os.environ.get("ROUNDS", "5"))
EVERY_ROUND = (interception, watching, proxy_http, proxy_redis, clock, monitor, overhead)
# These take long and vary little.
ONCE = (scale, jobs)


def main(names: list[str]) -> None:
    known = [each.__name__ for each in EVERY_ROUND + ONCE]
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark is called {min(unknown)}. There are: {', '.join(known)}")
    turns = [each for each in EVERY_ROUND * ROUNDS + ONCE if each.__name__ in (names or known)]
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as folder:
        for turn, benchmark in enumerate(turns, 1):
            print(f"{turn} of {len(turns)}: {benchmark.__name__}", file=sys.stderr)
            figures += benchmark.measure(Path(folder).resolve())
    print(table(figures))


main(sys.argv[1:])
