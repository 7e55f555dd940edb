def print(*values, sep = " ", **unknown):
    _call("print", [sep.join([str(value) for value in values])], unknown)

def getenv(name, default = None, **unknown):
    value = _call("getenv", [name], unknown)
    return default if value == None else value

def sum(values, start = 0):
    for value in values:
        start = start + value
    return start

# wrapping.py puts these two around some of Starlark's own functions.
def _with_trimmed_ranges(function):
    def trimmed(*args, **kwargs):
        sizes = [len(each) for each in args if type(each) in ("list", "tuple", "dict", "range")]
        args = [each[:min(sizes)] if type(each) == "range" else each for each in args]
        return function(*args, **kwargs)

    return trimmed

def _with_short_ranges(function):
    def checked(*args, **kwargs):
        if args and type(args[0]) == "range" and len(args[0]) > 100000:
            # The call also lets a timeout or an interrupt through.
            _call("_check_range", [len(args[0])])
        return function(*args, **kwargs)

    return checked
