# The monitors of each fault assumption, by the number of its reference.
_fault_monitors = {}

# Those that this test has taken on.
_watching = []

def _claimed(monitors):
    for each in _as_list(monitors):
        _claim_monitor(each)
    return _as_list(monitors)

def _monitors_of(faults):
    return [m for each in faults for m in _fault_monitors.get(getattr(each, "_faultbox_ref", 0), [])]

def _watch(monitors):
    for each in monitors:
        if each not in _watching:
            _watching.append(each)
            _adopt(each)

def _with_monitors(arm):
    def arm_and_watch(*args, **kwargs):
        _watch(_monitors_of(args))
        return arm(*args, **kwargs)

    return arm_and_watch

def fault_assumption(name = None, faults = None, monitors = None, **given):
    made = _call("fault_assumption", [name, _as_list(faults)], given)
    _fault_monitors[made._faultbox_ref] = _claimed(monitors) + _monitors_of(_as_list(faults))
    return made

def _scenario_name(maker, run):
    return _call("_scenario_name", [maker, type(run), str(run)])

def scenario(scenario = None, **unknown):
    _check_declaration("scenario", unknown)
    _compose_test("scenario", scenario, None, dict(name = _scenario_name("scenario", scenario), scenario = scenario))
    return scenario

def fault_scenario(name = None, scenario = None, faults = None, expect = None, monitors = None, timeout = None, **unknown):
    _check_declaration("fault_scenario", unknown)
    _call("_check_faults", _as_list(faults))
    given = dict(name = name, scenario = scenario, timeout = timeout)
    _compose_test("fault_scenario", scenario, expect, given, _as_list(faults), _claimed(monitors))

def fault_matrix(scenarios = None, faults = None, default_expect = None, overrides = None, exclude = None, monitors = None, require_faults_fire = False, timeout = None, **unknown):
    _check_declaration("fault_matrix", unknown)
    scenarios, faults, monitors = _as_list(scenarios), _as_list(faults), _claimed(monitors)
    names = [_scenario_name("fault_matrix", each) for each in scenarios]

    # Python cannot tell functions apart, so it gets the names of those that are scenarios.
    def named(key):
        is_known = type(key) in ("tuple", "list") and key and key[0] in scenarios
        return [names[scenarios.index(key[0])]] + list(key[1:]) if is_known else key

    overridden = [named(key) for key in overrides] if type(overrides) == "dict" else []
    excluded = [named(key) for key in _as_list(exclude)]
    for row, column, override in _call("_matrix_cells", [names, faults, type(overrides), overridden, excluded]):
        cell = [names[row], faults[column].name]
        given = dict(name = "_".join(["matrix"] + cell), scenario = scenarios[row], cell = cell, timeout = timeout, require_faults_fire = require_faults_fire)
        expect = default_expect if override == None else overrides.values()[override]
        _compose_test("fault_matrix", scenarios[row], expect, given, [faults[column]], monitors)
