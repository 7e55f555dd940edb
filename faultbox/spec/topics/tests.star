# In one call, since the top level runs again for every test.
def _declare_tests(exports):
    names = [name for name, value in exports.items() if name.startswith("test_") and type(value) == "function"]
    for name, number in zip(names, _call("_declare_tests", [" ".join(names)])):
        _functions[number] = exports[name]

def _as_list(value):
    if type(value) in ("list", "tuple"):
        return list(value)
    return [] if value == None else [value]

def _check_declaration(maker, unknown):
    _call("_check_declaration", [maker], {keyword: None for keyword in unknown})

def _compose_test(maker, run, expect, given, faults = [], monitors = []):
    expected = _as_list(expect)
    checks = [each for each in expected if not _is_property(each)]
    properties = [each for each in expected if _is_property(each)]

    def body():
        _enter_stage("setup", checks)
        for each in properties:
            _adopt(each)
        _watch(monitors + _monitors_of(faults))
        if given.get("terminate_when"):
            _terminate_when(given["terminate_when"])
        if given.get("setup"):
            given["setup"]()
        windows = _call("_arm_assumptions", faults)
        _enter_stage("scenario", checks)
        result = run()
        _enter_stage("expect", checks)
        for check in checks:
            _check_answer(check(result))
        _enter_stage("checked", checks)
        _call("_disarm", windows)

    return _call("_declare_composed", [maker, body, [_expectation_kind(e) for e in expected]], given)

def test(name = None, body = None, setup = None, expect = None, timeout = None, terminate_when = None, assume = None, **unknown):
    _check_declaration("test", unknown)
    given = dict(name = name, body = body, setup = setup, timeout = timeout, terminate_when = terminate_when)
    _assumptions[_compose_test("test", body, expect, given)] = _as_list(assume)

# Here, because the prelude's files run in name order and `fault` must exist by now.
fault = _with_monitors(fault)
fault_start = _with_monitors(_builtin("fault_start"))
