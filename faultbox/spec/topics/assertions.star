def _message(message):
    return "" if message == None else str(message)

def assert_true(cond, message = None, **unknown):
    shown = "" if cond else repr(cond)
    _call("assert_true", [bool(cond), _message(message), type(cond), shown], unknown)

def assert_eq(a, b, message = None, **unknown):
    sides = [] if a == b else [(type(a), repr(a)), (type(b), repr(b))]
    _call("assert_eq", [not sides, _message(message)] + sides, unknown)

def fail(*values, sep = " ", **unknown):
    _call("fail", [sep.join([str(value) for value in values])], unknown)
