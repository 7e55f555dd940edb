# Each event's methods are made once, so that an event equals itself.
_event_methods = {}

def _unpack(batch):
    blanks, methods, rows, apart = batch
    found = []
    for seq, kind, event_type, service, timestamp, pairs, data in json.decode(rows):
        fields = dict(pairs)
        data = fields if data == None else apart[data] if type(data) == "int" else dict(data)
        attributes = blanks | fields
        attributes.update(seq = seq, type = kind, event_type = event_type, service = service)
        attributes.update(timestamp = timestamp, fields = fields, data = data)
        if methods:
            if seq not in _event_methods:
                _event_methods[seq] = {name: _query(name, {"seq": seq}) for name in methods}
            attributes.update(_event_methods[seq])
        found.append(struct(**attributes))
    return found

def _by_number(value):
    return {"seq": value.seq} if hasattr(value, "event_type") else value

def _query(*bound):
    def query(*args, **kwargs):
        given = {name: _by_number(value) for name, value in kwargs.items()}
        kind, answer = _call("_query", list(bound) + [_by_number(each) for each in args], given)
        if kind == "plain":
            return answer
        return _unpack(answer)[0] if kind == "one" else _unpack(answer)

    return query

_TRACE = struct(**{
    name: _query(name)
    for name in "event first last count events events_between events_within causal_chain".split()
})

def _scan(scan, conditions, only_first = False):
    where = conditions.get("where")
    found = []
    for _ in _FOREVER:
        batch = _unpack(_call("_next_events", [scan]))
        if not batch:
            break
        for event in batch:
            if where == None or where(event):
                if only_first:
                    return [event]
                found.append(event)
    return found

def _first_event(scan, conditions):
    for event in _scan(scan, conditions, only_first = True):
        return {name: getattr(event, name) for name in ("seq", "type", "service", "fields")}
    return None

def events(*args, **conditions):
    scan = _call("events", args, conditions)
    found = _scan(scan, conditions)
    _call("_finish_events", [scan])
    return found

def assert_never(*args, **conditions):
    scan = _call("assert_never", args, conditions)
    _call("_finish_never", [scan, _first_event(scan, conditions)])

def assert_eventually(*args, **conditions):
    scan = _call("assert_eventually", args, conditions)
    for _ in _FOREVER:
        found = _first_event(scan, conditions)
        if found or not _call("_wait_for_events", [scan]):
            break
    _call("_finish_eventually", [scan, found])

def assert_before(first = None, then = None, **unknown):
    scans = _call("assert_before", [first, then], unknown)
    _call("_finish_before", [scans, [_first_event(*side) for side in zip(scans, [first, then])]])
