def _declare_tests(exports):
    for name, value in exports.items():
        if name.startswith("test_") and type(value) == "function":
            _call("_declare_test", [name, value])
