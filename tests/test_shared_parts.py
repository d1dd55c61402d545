"""The formatting, validation and progress modules that every layer uses."""

import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monro import progress
from monro.errors import InputError
from monro.formatting import format_aligned_rows, format_html_table, format_list, format_number, format_significant
from monro.validation import validate_fraction, validate_integer


@given(st.floats(allow_nan=False))
def test_format_number_round_trips(value):
    assert float(format_number(value)) == value


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, "0"), (math.nan, ""), (0.5, "0.5000"), (999.96, "1000"), (123456.7, "123457"), (2e7, "2.000e+07")],
)
def test_format_significant_keeps_four_digits(value, expected):
    assert format_significant(value) == expected


def test_format_list_counts_omitted_items():
    assert format_list("abc") == "a, b, c"
    assert format_list(range(10)) == "0, 1, 2, 3, 4, 5, 6, 7 and 2 more"
    assert format_list(range(10), 2008).endswith("7 and 2,000 more")


def test_table_cells_are_escaped_and_aligned():
    rows = [("name", "x", "note"), ("a\x1b", "10", ""), ("<b>", "2", "two")]
    assert format_aligned_rows(rows, right_aligned=[1]) == ["name    x  note", "a\\x1b  10", "<b>     2  two"]
    assert "<td>&lt;b&gt;</td><td>2</td>" in format_html_table(rows[0], rows[1:])


@pytest.mark.parametrize("value", [0, 1, 95, math.nan, "0.5", None])
def test_validate_fraction_rejects_values_outside_the_unit_interval(value):
    with pytest.raises(InputError, match=r"level is .*not a percentage"):
        validate_fraction("level", value)


@pytest.mark.parametrize("value", [3.0, 2**63 - 1])
def test_validate_integer_returns_the_exact_int(value):
    result = validate_integer("seed", value, 0)
    assert (type(result), result) == (int, value)


@pytest.mark.parametrize("value", [0, 11, 2.5, math.inf, math.nan, "3", None])
def test_validate_integer_reports_its_bounds(value):
    with pytest.raises(InputError, match=r"threads is .*an integer, from 1 to 10"):
        validate_integer("threads", value, 1, 10)


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "longer\rshort \r     \r"), (False, "longer\nshort\n")])
def test_status_line_is_rate_limited_and_overwrites_only_on_a_terminal(is_terminal, expected, monkeypatch):
    stderr, clock = io.StringIO(), [0.0]
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    status_line = progress.StatusLine()
    for text in ("longer", "short"):
        assert not status_line.is_due
        clock[0] += 20
        assert status_line.is_due
        status_line.print_line(text)
    status_line.clear_line()
    assert stderr.getvalue() == expected
