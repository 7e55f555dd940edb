# What the notes API does when it loses Redis. The wrapped and the unmodified stack share this spec.

redis = service("redis", interface("main", "redis", 6379), remote = "redis", healthcheck = ready())

# The process that listens on port 8080.
api = service("api", interface("main", "http", 8080), attach = True, depends_on = [redis])

def save(text):
    return api.put(path = "/notes/shopping", body = text)

def load_note():
    return api.get(path = "/notes/shopping")

def test_note_is_stored():
    assert_eq(save("milk").status, 201)
    assert_eq(load_note().body, "milk")

def test_refused_connection_is_reported_and_survived():
    assert_eq(save("milk").status, 201)

    answer = fault(api, connect = deny("ECONNREFUSED", to = redis.main), run = lambda: save("eggs"))

    assert_eq(answer.status, 503, "a note that was not stored must not be acknowledged")
    assert_true("Connection refused" in answer.body)
    assert_eq(load_note().body, "milk")
    assert_eq(save("eggs").status, 201)
