from concurrent.futures import Future
from textwrap import dedent

import pytest

from faultbox.model.errors import SpecError
from faultbox.model.events import Event
from faultbox.model.results import TestEnded
from faultbox.model.steps import StepResult
from faultbox.spec import load_spec

SERVICES = """\
db = service("db", "db", interface("main", "redis", 6000), ops={"wal": op(["write"], "*.wal")})
api = service("api", "api", interface("web", "http", 6001), interface("raw", "tcp", 6002),
              observe=[observe.stdout(decoder=decoder("json"))])
"""


def done(value=None):
    future = Future()
    future.set_result(value)
    return future


class MemoryLive:
    """A running test that is only a list of what was asked of it."""

    is_rehearsal = False

    def __init__(self):
        self.ended = Future()
        self.history = []
        self.windows = []
        self.log = []
        self.diagnostics = []
        self.assertions = 0
        self.result = StepResult(ok=True)
        self.on_sleep = done

    def emit(self, type, service, **fields):
        self.log.append(Event(len(self.log) + 1, 0, type, type, service, fields, {}))

    def step(self, interface, name, arguments):
        self.history.append((str(interface), name, arguments))
        return done(self.result)

    def sleep(self, seconds):
        self.history.append(("sleep", seconds))
        return self.on_sleep()

    def arm(self, service, rules):
        self.windows.append((service, rules))
        self.history.append(("arm", service, *map(str, rules)))
        return len(self.windows)

    def disarm(self, window):
        self.history.append(("disarm", window))

    def events(self, after_seq=0):
        return iter(self.log[after_seq:])

    def recorded_syscalls(self, service):
        rules = [rule for name, rules in self.windows if name == service for rule in rules]
        return frozenset(call for rule in rules for call in rule.syscalls)

    def count_assertion(self):
        self.assertions += 1

    def diagnose(self, diagnostic):
        self.diagnostics.append(diagnostic)


@pytest.fixture
def live():
    return MemoryLive()


@pytest.fixture
def new_live():
    return MemoryLive


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda content, **options: load_spec(write("faultbox.star", content), **options)


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(SpecError) as caught:
            load(content)
        return caught.value

    return refusal


@pytest.fixture
def run(load, write, live):
    """Runs a test body, which starts on line 3. Gives its verdict, or None when it returns."""

    def run(body):
        write("services.star", SERVICES)
        lines = "".join(f"    {line}\n" for line in dedent(body).strip().split("\n"))
        spec = load(f'load("services.star", "db", "api")\ndef test_it():\n{lines}')
        try:
            spec.evaluate(live, spec.suite.tests[0]).call(spec.suite.tests[0].body)
        except TestEnded as ended:
            return ended.verdict
        return None

    return run
