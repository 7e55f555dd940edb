match = struct(**{kind: _builtin("_match", (kind,)) for kind in ("event", "any", "all", "never")})

_adopt = _builtin("_adopt")
_claim_monitor = _builtin("_claim_monitor")
_terminate_when = _builtin("_terminate_when")

# Each monitor's state, update and check, by its number.
_monitors = {}

def _is_property(value):
    return hasattr(value, "_faultbox_ref") and _call("_is_property", [value])

def monitor(*args, state_init = None, **options):
    made = _call("monitor", args, options)
    state = state_init() if type(state_init) == "function" else state_init
    _monitors[made._faultbox_ref] = [state, options.get("update"), options.get("check")]
    return made

def _first_refused(watcher, batch):
    state, update, check = watcher
    for event in _unpack(batch):
        if update:
            state = update(event, state)
        if check and not check(event, state):
            return event.seq
    watcher[0] = state
    return 0

def _judge():
    for _ in _FOREVER:
        check = _call("_next_check")
        if not check:
            break
        number, batch = check
        answer = _first_refused(_monitors[number], batch) if batch else _functions[number](_TRACE)
        _call("_checked", [answer if batch else bool(answer)])

# waiting.py posts it under this number.
_functions[0] = _judge

def await_event(*args, **globs):
    search = _call("await_event", args, globs)
    wanted = args[0] if args and type(args[0]) == "function" else None
    for _ in _FOREVER:
        unasked, batch = _call("_candidates", [search])
        for event in _unpack(batch):
            if unasked or not wanted or wanted(event):
                _call("_awaited", [search, True])
                return event
        _call("_awaited", [search, False])

def await_stable(*args, **options):
    quiet = _call("await_stable", args, options)
    for _ in _FOREVER:
        if _call("_is_stable", [quiet]):
            break
