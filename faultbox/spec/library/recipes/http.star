"""Faults for services that speak HTTP."""

def _refusal(status, message, headers, path, options):
    return response(status = status, body = {"error": message}, headers = headers, path = path, **options)

def _rate_limited(path = "*", **options):
    """429 Too Many Requests, with Retry-After: 1."""
    return _refusal(429, "Too Many Requests", {"Retry-After": "1"}, path, options)

def _server_error(path = "*", **options):
    """500 Internal Server Error."""
    return error(status = 500, path = path, **options)

def _service_unavailable(path = "*", **options):
    """503 Service Unavailable, with no word on when to retry."""
    return error(status = 503, path = path, **options)

def _gateway_timeout(path = "*", **options):
    """504 Gateway Timeout, at once."""
    return error(status = 504, path = path, **options)

def _maintenance_window(path = "*", **options):
    """503 Service Unavailable, with Retry-After: 120."""
    return _refusal(503, "Down for maintenance", {"Retry-After": "120"}, path, options)

def _unauthorized(path = "*", **options):
    """401 Unauthorized, as for a bearer token that has expired."""
    return _refusal(401, "Unauthorized", {"WWW-Authenticate": 'Bearer error="invalid_token"'}, path, options)

def _forbidden(path = "*", **options):
    """403 Forbidden."""
    return error(status = 403, path = path, **options)

def _connection_drop(path = "*", **options):
    """Resets the connection before the server sees the request."""
    return drop(path = path, **options)

def _slow_endpoint(path = "*", duration = "3s", **options):
    """Holds each request back, then forwards it."""
    return delay(delay = duration, path = path, **options)

def _flaky(path = "*", probability = "20%", **options):
    """500 Internal Server Error for some requests."""
    return error(status = 500, path = path, probability = probability, **options)

http = struct(
    rate_limited = _rate_limited,
    server_error = _server_error,
    service_unavailable = _service_unavailable,
    gateway_timeout = _gateway_timeout,
    maintenance_window = _maintenance_window,
    unauthorized = _unauthorized,
    forbidden = _forbidden,
    connection_drop = _connection_drop,
    slow_endpoint = _slow_endpoint,
    flaky = _flaky,
)
