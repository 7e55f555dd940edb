"""What loading a spec makes of its mocks."""

import pytest

from faultbox.model.errors import SpecError
from faultbox.spec import load_spec

PRELUDE = """load("@faultbox/mocks/redis.star", "redis")
H, T, R = [interface("main", p, 80) for p in ("http", "tcp", "redis")]; OK = text_response()
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('mock_service("m")', "needs an interface"),
        ('mock_service("m", R)', "redis.server()"),
        ('mock_service("m", H, route = {})', 'Did you mean "routes"'),
        ('mock_service("m", H, routes = {"/x": OK})', "not an HTTP route"),
        ('mock_service("m", H, routes = {"GET /x?a=1": OK})', "has a query"),
        ('mock_service("m", H, routes = {"GET /*": OK, "get /{id}": OK})', "are the same"),
        ('mock_service("m", H, routes = {"GET /": "hi"})', "must be dynamic(fn)"),
        ('mock_service("m", T, default = status_only(500))', "carry only a body"),
        ('mock_service("m", H); mock_service("n", T)', "both have port 80"),
        ('json_response({"a": 1})', "status= must be an integer"),
        ("json_response(body = len)", "cannot be sent"),
        ('text_response(204, "x")', "has no body"),
        ('text_response(headers = {"A": "b\\r\\nC: d"})', "one line of text"),
        ('text_response(headers = {"Content-Length": 1})', "frames the body itself"),
        ('bytes_response(hex = "zz")', "not hexadecimal"),
        ("status_only(99)", "not from 200 to 599"),
        ('redirect("/", 200)', "not from 300 to 399"),
        ("dynamic(OK)", "must be a function"),
        ('redis.server("m", H)', 'cannot speak "http"'),
        ('redis.server("m", R, {"k": None})', "cannot hold None"),
        ('redis.server("m", R, {"k": []})', "cannot hold the empty"),
    ],
)
def test_a_mistake_names_its_line(project, line, message):
    with pytest.raises(SpecError) as caught:
        load_spec(project.write("faultbox.star", PRELUDE + line))
    assert message in str(caught.value)
    assert str(caught.value.location) == "faultbox.star:3"


def test_a_redis_mock_alone_turns_the_proxy_on(project):
    path = project.write("faultbox.star", PRELUDE + 'redis.server("m", R)')
    assert load_spec(path).suite.needs_proxy
