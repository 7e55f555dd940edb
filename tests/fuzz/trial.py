"""Runs one target on many inputs, in a process of its own, and keeps those that break it."""

import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

# In CPU time, so that a busy machine makes no findings.
SECONDS_FOR_AN_INPUT = 4
MEMORY_BYTES = 1 << 30
FINDINGS = Path("build/fuzz")


class TooSlow(BaseException):
    """No `except Exception` in the code under test may swallow it."""


class Trial:
    def __init__(self, name, target, seconds, phase):
        self._name, self._target, self._phase = name, target, phase
        self._deadline = time.process_time() + seconds
        self._runs = self._refused = 0
        self._findings = set()
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        signal.signal(signal.SIGVTALRM, _too_slow)

    def run(self, data):
        """Ends the process once the time is spent, since libFuzzer never returns."""
        self._runs += 1
        try:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_FOR_AN_INPUT)
                self._target.check(data)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except self._target.refusals:
            self._refused += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Starlark's parser is no Exception.
            self._keep(data, error)
        if time.process_time() > self._deadline:
            counts = f"{self._runs} runs, {self._refused} refused, {len(self._findings)} findings"
            print(f"{self._name}, {self._phase}: {counts}", flush=True)
            os._exit(bool(self._findings))

    def _keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        place = None if isinstance(error, TooSlow) else (frames[-1].filename, frames[-1].lineno)
        if (type(error), place) not in self._findings:
            self._findings.add((type(error), place))
            path = FINDINGS / f"{self._name}-{self._phase}-{len(self._findings)}"
            path.write_bytes(data)
            where = "".join(traceback.format_list(frames[1:][-4:]))
            print(f"{path}: {error!r:.300}\n{where}", flush=True)


def _too_slow(number, frame):
    raise TooSlow


def for_each_target(targets, fuzz):
    """Takes CORPUS SECONDS SEED [NAME...] from the command line, and exits with 1 on a finding."""
    corpus, seconds, seed, *names = sys.argv[1:]
    if unknown := set(names) - set(targets):
        sys.exit(f"{', '.join(unknown)}: no such target. There are {', '.join(targets)}.")
    FINDINGS.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in names or targets:
        folder = Path(corpus, name)
        folder.mkdir(exist_ok=True)
        for number, data in enumerate(targets[name].seeds):
            (folder / f"seed-{number}").write_bytes(data)
        if not (child := os.fork()):
            fuzz(name, folder, float(seconds), int(seed))
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(f"{name} FAILED with {code}", flush=True)
            failed = True
    sys.exit(failed)
