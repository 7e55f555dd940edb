def _window(name):
    def window(*args, **kwargs):
        opened = _call(name, args, kwargs)
        result = kwargs["run"]()
        _call("_disarm", opened)
        return result

    return window

fault_all = _window("fault_all")
trace = _window("trace")
partition = _window("partition")
