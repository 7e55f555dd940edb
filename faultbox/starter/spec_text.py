"""Drafts as a spec: the services, and tests that fault each."""

import keyword
import re
from collections.abc import Sequence

from faultbox.starter.draft import Draft
from faultbox.starter.literals import Source, comment, literal, variables_in

_RESERVED = {
    *keyword.kwlist,
    *("service", "interface", "ready", "op", "determinism", "getenv", "secret", "fail", "load"),
    *("fault", "fault_start", "fault_stop", "deny", "answer", "test", "http", "tcp", "json"),
    *("assert_true", "assert_eventually", "events", "trace", "process", "print"),
}
_LEAKS = """\
# Leaks, such as clock reads, are only reported. With strict = True they fail a test.
determinism(strict = False)"""
_SECRET = """\
def secret(name):
    return getenv(name) or fail("set the environment variable " + name)"""
_LOST_REPLY = """\
def test_{id}_answers():
    answer = {step}
    assert_true(answer.ok, answer.error)

def test_{id}_survives_a_lost_reply():
    answer = fault(
        {id},
        reply = deny("ECONNRESET", to = {id}.main),
        run = lambda: {step},
    )
    assert_true(not answer.ok, "the client sees the failure")
    assert_eventually(service = {name}, type = "syscall", decision = "deny*")
    answer = {step}
    assert_true(answer.ok, "it serves again afterwards: " + answer.error)"""
_INTERRUPTED = """\
# Its requests are unknown, so the answer is not checked. Send a real one, and assert on that.
def test_{id}_survives_an_interrupted_{call}():
    fault_start({id}, {call} = deny("EINTR", nth = 1))
    {step}
    assert_eventually(service = {name}, syscall = "{call}", decision = "deny*")
    {step}
    assert_eventually(service = {name}, syscall = "{call}", decision = "allow")"""
_STEPS = {
    "http": 'get(path = "/")',
    "redis": "ping()",
    "postgres": 'query(sql = "SELECT 1")',
    "tcp": 'send(data = "hello", timeout = "1s")',
    "udp": 'send_no_reply(data = "hello")',
}


def spec_text(drafts: Sequence[Draft], notes: Sequence[str]) -> str:
    """The drafts are in dependency order."""
    ids: dict[str, str] = {}
    for draft in drafts:
        name = re.sub(r"\W", "_", draft.name)
        name = f"service_{name}" if re.match("[0-9]|test_", name) else name
        while name in _RESERVED or name in ids.values():
            name += "_service"
        ids[draft.name] = name
    blocks = ["\n".join(comment(f"Note: {note}.") for note in notes)]
    # Declaring a contract would also patch the clock of a process that is someone else's.
    if not any("attach" in draft.keywords for draft in drafts):
        blocks.append(_LEAKS)
    if any(not default for draft in drafts for _, default in variables_in(draft.keywords)):
        blocks.append(_SECRET)
    blocks += [_service(draft, ids) for draft in drafts]
    blocks += [_tests(draft, ids[draft.name]) for draft in drafts if draft.is_tested]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _has_known_request(draft: Draft) -> bool:
    protocol = draft.ports[0].protocol
    if protocol == "postgres":
        return "POSTGRES_PASSWORD" in draft.keywords.get("env", {})
    if protocol == "redis":
        guarded = "requirepass" in str(draft.keywords.get("args"))
        return not guarded or "REDIS_PASSWORD" in draft.keywords.get("env", {})
    return protocol == "http"


def _healthcheck(draft: Draft) -> Source:
    port = draft.ports[0]
    # ready() logs in, which takes the password.
    if port.protocol in ("redis", "postgres") and not _has_known_request(draft):
        address = f"{draft.keywords.get('remote', 'localhost')}:{port.number}"
        return Source(f'tcp({literal(address)}, timeout = "30s")')
    return Source('ready(timeout = "30s")')


def _service(draft: Draft, ids: dict[str, str]) -> str:
    keywords = draft.keywords | {"depends_on": [Source(ids[name]) for name in draft.depends_on]}
    if draft.ports:
        keywords["healthcheck"] = _healthcheck(draft)
    if draft.is_tested and _has_known_request(draft):
        keywords["ops"] = {"reply": Source('op(syscalls = ["write", "sendto"])')}
    lines = [literal(draft.name)]
    if binary := keywords.pop("binary", None):
        lines.append(literal(binary))
    for index, port in enumerate(draft.ports):
        name = f"{port.protocol}{port.number}" if index else "main"
        lines.append(f'interface("{name}", "{port.protocol}", {port.number})')
    lines += [f"{key} = {literal(value)}" for key, value in keywords.items() if value]
    return f"{ids[draft.name]} = service(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def _tests(draft: Draft, identifier: str) -> str:
    protocol = draft.ports[0].protocol
    return (_LOST_REPLY if _has_known_request(draft) else _INTERRUPTED).format(
        id=identifier,
        name=literal(draft.name),
        step=f"{identifier}.main.{_STEPS[protocol]}",
        call="recvfrom" if protocol == "udp" else "accept",
    )
