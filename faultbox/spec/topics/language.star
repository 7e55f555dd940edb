def print(*values, sep = " ", **unknown):
    _call("print", [sep.join([str(value) for value in values])], unknown)

def getenv(name, default = None, **unknown):
    value = _call("getenv", [name], unknown)
    return default if value == None else value

def sum(values, start = 0):
    for value in values:
        start = start + value
    return start
