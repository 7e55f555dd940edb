import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultbox.model.errors import SpecError
from faultbox.model.quantities import (
    SECOND,
    format_duration,
    parse_duration,
    parse_probability,
    parse_rate,
)


@given(st.integers(0, 2**21), st.sampled_from([1, 1000, 10**6, SECOND, 3600 * SECOND]))
def test_a_duration_survives_formatting(count, unit):
    assert parse_duration(format_duration(count * unit)) == count * unit


@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_parts_add_up_exactly(minutes, seconds, thousandths):
    expected = (minutes * 60 + seconds) * SECOND + thousandths * 10**6
    assert parse_duration(f"{minutes}m{seconds}.{thousandths:03}s") == expected


@given(st.text("0123456789.-e% hmsnuµ", max_size=8))
def test_any_text_is_in_range_or_refused(text):
    with contextlib.suppress(SpecError):
        assert 0 <= parse_duration(text) < 2**63
    with contextlib.suppress(SpecError):
        assert 0 <= parse_probability(text) <= 1


@pytest.mark.parametrize("text", ["", "5", "-1s", "1 s", "1d", "1.2.3s", "9999999h", 5, None])
def test_bad_durations(text):
    with pytest.raises(SpecError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize("value", ["20%", " 20 % ", "0.2", 0.2])
def test_probabilities(value):
    assert parse_probability(value) == 0.2


@pytest.mark.parametrize("value", ["101%", 20, -0.1, float("nan"), True, "half", ""])
def test_bad_probabilities(value):
    with pytest.raises(SpecError, match="probability"):
        parse_probability(value)


SCALES = {"": 1, "k": 10**3, "M": 10**6, "g": 10**9, "Ki": 2**10, "mi": 2**20, "Gi": 2**30}


@given(st.integers(1, 10**6), st.sampled_from(sorted(SCALES)), st.sampled_from(["bit", "bps"]))
def test_eight_bits_are_a_byte_at_every_scale(count, scale, bits):
    expected = count * SCALES[scale]
    assert parse_rate(f"{count}{scale}B/s") == parse_rate(f"{8 * count} {scale}{bits}") == expected


def test_spacing_is_read_once():
    with pytest.raises(SpecError, match="not a probability"):
        parse_probability("1" + " " * 10**6 + "x")
