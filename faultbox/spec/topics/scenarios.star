def _scenario_name(maker, run):
    if _only_test and not _declared:
        return str(run).rpartition(".")[2]
    return _call("_scenario_name", [maker, type(run), str(run)])

def scenario(scenario = None, **unknown):
    if _leave_out(str(scenario).rpartition(".")[2]):
        return scenario
    _check_declaration("scenario", unknown)
    _compose_test("scenario", scenario, None, dict(name = _scenario_name("scenario", scenario)))
    return scenario

def fault_scenario(name = None, scenario = None, faults = None, expect = None, monitors = None, timeout = None, **unknown):
    if _leave_out(name, expect, monitors):
        return
    _check_declaration("fault_scenario", unknown)
    _call("_check_faults", _as_list(faults))
    given = dict(name = name, timeout = timeout)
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
    replacements = overrides.values() if overridden else []
    excluded = [named(key) for key in _as_list(exclude)]
    for row, column, override in _call("_matrix_cells", [names, faults, type(overrides), overridden, excluded]):
        cell = [names[row], faults[column].name]
        name = "_".join(["matrix"] + cell)
        expect = default_expect if override == None else replacements[override]
        if _leave_out(name, expect):
            continue
        given = dict(name = name, cell = cell, timeout = timeout, require_faults_fire = require_faults_fire)
        _compose_test("fault_matrix", scenarios[row], expect, given, [faults[column]], monitors)
