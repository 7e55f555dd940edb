"""tcp, http and ready: how to tell that a service has started."""

from urllib.parse import SplitResult, urlsplit

from msgspec.structs import replace

from faultbox.model.errors import SpecError
from faultbox.model.quantities import parse_seconds
from faultbox.model.services import Healthcheck
from faultbox.spec.calls import Builtin, Call, CallArguments
from faultbox.spec.values import Ref


def _tcp(call: Call) -> Ref:
    given = call.bind("addr", "timeout")
    written = given.required("addr", str)
    address = f"localhost{written}" if written.startswith(":") else written
    parts = _split(f"//{address}")
    if parts is None or parts.port is None or parts.netloc != address:
        raise SpecError(f'tcp(): "{written}" is not an address', 'Write it as "localhost:8080".')
    return _with_timeout(call, given, Healthcheck("tcp", address))


def _http(call: Call) -> Ref:
    given = call.bind("url", "timeout")
    written = given.required("url", str)
    url = written if "://" in written.partition("?")[0] else f"http://{written}"
    parts = _split(url)
    if parts is None or parts.scheme not in ("http", "https"):
        raise SpecError(
            f'http(): "{written}" is not an HTTP URL', 'Write it as "localhost:8080/health".'
        )
    return _with_timeout(call, given, Healthcheck("http", url))


def _ready(call: Call) -> Ref:
    return _with_timeout(call, call.bind("timeout"), Healthcheck("ready"))


def _split(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        return parts if parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def _with_timeout(call: Call, given: CallArguments, check: Healthcheck) -> Ref:
    if given.has("timeout"):
        check = replace(check, timeout=parse_seconds(given.raw("timeout")))
    if check.timeout == 0:
        raise SpecError(f"{call.name}(): no service can start within a timeout of zero")
    return call.context.refs.add(check, f"{call.name}(...)")


BUILTINS: dict[str, Builtin] = {"tcp": _tcp, "http": _http, "ready": _ready}
