def _enter_stage(stage, checks):
    if checks:
        _call("_enter_stage", [stage, _hung in checks])

def _check_answer(answer):
    if answer != None and not _is_property(answer):
        _call("_check_answer", [type(answer), bool(answer), "" if answer else repr(answer)])

def _expectation_kind(value):
    if value in (expect_success, expect_error_within, expect_hang):
        return "uncalled"
    return "hang" if value == _hung else "property" if _is_property(value) else type(value)

def _result_facts(result):
    names = ("ok", "status", "error", "duration_ms")
    if type(result) == "dict":
        return {name: result[name] for name in names if name in result}
    if type(result) == "struct":
        return {name: getattr(result, name) for name in names if hasattr(result, name)}
    return result if result in (None, False) else {}

def _results_facts(result):
    return [_result_facts(each) for each in (result if type(result) in ("list", "tuple") else [result])]

def _hung(result):
    _call("_not_hung")

def expect_hang():
    return _hung

def expect_success():
    return lambda result: _call("_expect_success", _results_facts(result))

def expect_error_within(*args, **kwargs):
    limit = _call("expect_error_within", args, kwargs)
    return lambda result: _call("_expect_error", [limit] + _results_facts(result))
