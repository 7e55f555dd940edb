"""mock_service, its routes and responses, and the Redis mock."""

import json
import re
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from faultbox.model.callback import Callback
from faultbox.model.errors import Location, SpecError
from faultbox.model.live import Live
from faultbox.model.mocks import (
    Answer,
    HttpRoute,
    Mock,
    PrefixRoute,
    RedisValue,
    Response,
    decoded_path,
)
from faultbox.model.services import Interface, Service
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.topics import services
from faultbox.spec.topics.service_keywords import KEYWORDS
from faultbox.spec.values import Ref, Struct, portable

_HTTP_KEY = re.compile(r"([A-Za-z-]+|\*) +(/.*)")
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_A_RESPONSE = "json_response(), text_response(), bytes_response(), status_only() or redirect()"
_WITHOUT_HTTP = "TCP and UDP carry only a body: use bytes_response(data=) or text_response(body=)."


class _Dynamic(msgspec.Struct, frozen=True):
    callback: Callback
    location: Location | None


class _Onlooker:
    """Stands in for `Live` in a dynamic function, which runs while the test waits for a step."""

    _ALLOWED = ("ended", "events", "recorded_syscalls", "count_assertion", "diagnose")

    def __init__(self, live: Live) -> None:
        self.live = live

    def __getattr__(self, name: str) -> Any:
        if name not in self._ALLOWED:
            raise SpecError(
                "a dynamic() function cannot take steps, wait, or arm and disarm faults",
                "Do that in the test. For a slow answer, fault the mock with delay(delay=).",
            )
        return getattr(self.live, name)


def _mock_service(call: Call) -> Struct:
    call.require_top_level()
    given = replace(call, args=call.args[:1]).bind(
        "name", keywords=("routes", "default", "depends_on")
    )
    interfaces = _interfaces(call, given, call.args[1:], ("http", "tcp", "udp"))
    has_http = any(each.protocol == "http" for each in interfaces)
    only_http = all(each.protocol == "http" for each in interfaces)
    http_routes: list[HttpRoute] = []
    prefix_routes: list[PrefixRoute] = []
    for key, value in given.get("routes", dict, {}).items():
        if not isinstance(key, str):
            raise SpecError(f"mock_service(): each key of routes= must be a string, not {key!r}")
        over_http = only_http or (has_http and bool(_HTTP_KEY.fullmatch(key)))
        answer = _answer(value, f"routes[{json.dumps(key, ensure_ascii=False)}]", over_http)
        if over_http:
            http_routes.append(_http_route(key, answer, http_routes))
        else:
            prefix_routes.append(PrefixRoute(key, answer))
    default = _answer(given.raw("default"), "default=", only_http) if given.has("default") else None
    return _declare(
        call, given, Mock(tuple(http_routes), tuple(prefix_routes), default), interfaces
    )


def _redis_server(call: Call) -> Struct:
    call.require_top_level()
    given = call.bind("name", "interface", "state", "depends_on")
    interfaces = _interfaces(call, given, [given.required("interface", object)], ("redis",))
    state = {_word(key): _stored(key, value) for key, value in given.get("state", dict, {}).items()}
    return _declare(call, given, Mock(state=state), interfaces)


def _declare(
    call: Call, given: CallArguments, mock: Mock, interfaces: tuple[Interface, ...]
) -> Struct:
    needed = KEYWORDS["depends_on"](call, given, "depends_on")
    name = interfaces[0].service
    service = Service(name, mock, call.folder, call.location, interfaces, cwd="", depends_on=needed)
    return services.declare(call, service)


def _interfaces(
    call: Call, given: CallArguments, values: list[Any], spoken: tuple[str, ...]
) -> tuple[Interface, ...]:
    name = services.checked_name(given)
    if not values:
        raise SpecError(f"{call.name}() needs an interface", "Nothing else can reach a mock.")
    for value in values:
        protocol = unwrap(value, Interface, f"{call.name}() needs interface(...)").protocol
        if protocol not in spoken:
            raise SpecError(
                f'{call.name}() cannot speak "{protocol}"',
                'Use redis.server() of "@faultbox/mocks/redis.star".'
                if protocol == "redis"
                else f"It speaks {', '.join(spoken)}.",
            )
    return tuple(services.owned(name, value) for value in values)


def _http_route(key: str, answer: Answer, earlier: list[HttpRoute]) -> HttpRoute:
    if not (parts := _HTTP_KEY.fullmatch(key.strip())):
        raise SpecError(f"{key!r} is not an HTTP route", 'Write it like "GET /users/*".')
    if "?" in key:
        raise SpecError(
            f"the route {key!r} has a query, and only the path is matched",
            'Read request["query"] in dynamic(fn).',
        )
    glob = decoded_path(re.sub(r"\{[^/{}]*\}", "*", parts[2]))
    route = HttpRoute(key, parts[1].upper(), glob, answer)
    for other in earlier:
        if (other.method, other.glob) == (route.method, route.glob):
            raise SpecError(f"the routes {other.key!r} and {key!r} are the same", "Keep one.")
    return route


def _answer(value: object, where: str, over_http: bool) -> Answer:
    if holds(value, _Dynamic):
        return unwrap(value, _Dynamic, "").callback
    demand = f"mock_service(): {where} must be dynamic(fn), {_A_RESPONSE}"
    response = unwrap(value, Response, demand)
    if response.needs_http and not over_http:
        raise SpecError(f"mock_service(): {where} has an HTTP status or headers", _WITHOUT_HTTP)
    return response


def _stored(key: object, value: object) -> RedisValue:
    if value in ([], {}):
        raise SpecError(f"redis.server(): Redis cannot hold the empty {value} of {key!r}")
    if isinstance(value, dict):
        return {_word(name): _word(item) for name, item in value.items()}
    return tuple(map(_word, value)) if isinstance(value, list) else _word(value)


def _word(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise SpecError(
            f"redis.server(): state= cannot hold {value!r} there",
            "A value is a string, a number, or a list or dict of those. json.encode() makes text.",
        )
    return str(value)


def _json_response(call: Call) -> Ref:
    given = call.bind("status", "body", "headers")
    try:
        data = portable(given.raw("body"))
    except ValueError as error:
        raise SpecError(f"json_response(): body= cannot be sent: {error}") from None
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    # A body that is left out is empty; body=None is JSON's null.
    is_given = "body" in call.kwargs or len(call.args) > 1
    return _with_body(call, given, text.encode() if is_given else b"", "application/json")


def _text_response(call: Call) -> Ref:
    given = call.bind("status", "body", "headers")
    return _with_body(call, given, given.get("body", str, "").encode(), "text/plain; charset=utf-8")


def _bytes_response(call: Call) -> Ref:
    given = call.bind("data", keywords=("hex", "status", "headers"))
    text, digits = given.optional("data", str), given.optional("hex", str)
    if (text is None) == (digits is None):
        raise SpecError("bytes_response() needs either data= or hex=")
    try:
        body = bytes.fromhex(digits or "") if text is None else text.encode()
    except ValueError:
        raise SpecError(f"bytes_response(): hex={digits!r} is not hexadecimal") from None
    return _with_body(call, given, body, "application/octet-stream", is_text=False)


def _with_body(
    call: Call, given: CallArguments, body: bytes, media_type: str, is_text: bool = True
) -> Ref:
    status = _status(call, given.get("status", int, 200))
    if body and status in (204, 304):
        raise SpecError(f"{call.name}(): a {status} has no body", f"Use status_only({status}).")
    headers = [_header(call, *pair) for pair in given.get("headers", dict, {}).items()]
    needs_http = status != 200 or bool(headers)
    if not any(name.lower() == "content-type" for name, _ in headers):
        headers.append(("Content-Type", media_type))
    return _made(call, Response(body, status, tuple(headers), is_text, needs_http))


def _status_only(call: Call) -> Ref:
    status = _status(call, call.bind("code").required("code", int))
    return _made(call, Response(status=status, needs_http=True))


def _redirect(call: Call) -> Ref:
    given = call.bind("location", "status")
    status = _status(call, given.get("status", int, 302), 300, 399)
    location = _header(call, "Location", given.required("location", str))
    return _made(call, Response(status=status, headers=(location,), needs_http=True))


def _made(call: Call, response: Response) -> Ref:
    return call.context.refs.add(response, f"{call.name}(...)")


def _status(call: Call, status: int, lowest: int = 200, highest: int = 599) -> int:
    if not lowest <= status <= highest:
        raise SpecError(f"{call.name}(): the status {status} is not from {lowest} to {highest}")
    return status


def _header(call: Call, name: object, value: object) -> tuple[str, str]:
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        raise SpecError(f"{call.name}(): {name!r} is not the name of a header")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise SpecError(f"{call.name}(): the mock frames the body itself", f"Remove {name}.")
    if isinstance(value, bool) or not isinstance(value, str | int) or _CONTROL.search(str(value)):
        raise SpecError(f"{call.name}(): the header {name} must be one line of text, not {value!r}")
    return name, str(value).strip()


def _dynamic(call: Call) -> Ref:
    given = call.bind("fn", "_answer")
    answer = given.function("_answer")
    if not given.function("fn") or not answer:
        raise SpecError("dynamic() needs a function, which takes the request")
    return call.context.refs.add(_Dynamic(answer, call.location), "dynamic(...)")


def _enter_dynamic(call: Call) -> None:
    call.context.live = cast(Live, _Onlooker(call.live))


def _leave_dynamic(call: Call) -> object:
    call.context.live = cast(_Onlooker, call.live).live
    declared, protocol, result = call.args
    location = declared.value.location
    if not holds(result, Response):
        message = f"the function of dynamic() returned {result!r}"
        raise SpecError(message, f"Return {_A_RESPONSE}.", location=location)
    if result.value.needs_http and protocol != "http":
        message = f"the function of dynamic() gave an HTTP status or headers to {protocol}"
        raise SpecError(message, _WITHOUT_HTTP, location=location)
    return result


BUILTINS: dict[str, Builtin] = {
    "mock_service": _mock_service,
    "redis.server": _redis_server,
    "json_response": _json_response,
    "text_response": _text_response,
    "bytes_response": _bytes_response,
    "status_only": _status_only,
    "redirect": _redirect,
    "dynamic": _dynamic,
    "_enter_dynamic": _enter_dynamic,
    "_leave_dynamic": _leave_dynamic,
}
