import pytest
import yaml

from faultbox.model.yaml_loading import load_yaml


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("!!bool maybe", "(?s)'maybe' is not a valid bool.*line 2"),
        ("!!int ''", "not a valid int"),
        ("!!float x", "not a valid float"),
        ("0x_", "not a valid int"),
        pytest.param("0x" + "f" * 5000, "not a valid int", id="long"),
        ("!!timestamp [1]", "expected a scalar"),
        ('"\\UFFFFFFFF"', "out of range"),
    ],
)
def test_a_bad_value_is_a_yaml_error(value, message):
    with pytest.raises(yaml.YAMLError, match=message):
        load_yaml(f"a: 1\nb: {value}\n", yaml.SafeLoader)


def test_times_stay_as_written():
    assert load_yaml("[2026-13-45, !!timestamp soon]", yaml.SafeLoader) == ["2026-13-45", "soon"]
