def _scan(scan, conditions, only_first = False):
    where = conditions.get("where")
    found = []
    for _ in _FOREVER:
        batch = _call("_next_events", [scan])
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
