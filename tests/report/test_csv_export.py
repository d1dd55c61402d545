import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import monro as mo
from monro.export import escape_cell


@pytest.mark.parametrize("text", ["007", "A-03", "-5", "+1.5", "-1e-3", "a=b", "Zoë", "O'Neil", "x; y"])
def test_safe_text_is_unchanged(text):
    assert escape_cell(text) == text


@given(st.text('=+-@ \t\r\n\x1b;",1aA(', max_size=8))
def test_escaped_cell_has_no_formula_or_control_character(text):
    cell = escape_cell(text)
    assert cell.isprintable()
    for part in cell.split(";"):
        if part.lstrip(' "').startswith(tuple("=+-@")):
            float(part)


def test_write_csv_escapes_text_and_keeps_numbers(tmp_path):
    table = pd.DataFrame({"=x": [-1.5, np.nan], "kind": pd.Categorical(["@a", "b"]), "mixed": [-2.0, "-b"]})
    mo.write_csv(table.set_axis(pd.Index(["=1+1", "007"], name="ID")), tmp_path / "t.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "t.csv").read_text())))
    assert rows == [["ID", "'=x", "kind", "mixed"], ["'=1+1", "-1.5", "'@a", "-2.0"], ["007", "", "b", "'-b"]]
    assert list(table.columns) == ["=x", "kind", "mixed"]


def test_failed_write_keeps_existing_file(tmp_path):
    def generate_chunks():
        yield pd.DataFrame({"a": [1]})
        raise OSError("disk full")

    (path := tmp_path / "t.csv").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        mo.write_csv(generate_chunks(), path)
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("missing", ["", "N,A"])
def test_large_table_has_the_text_that_pandas_writes(tmp_path, missing):
    rng, row_count = np.random.default_rng(0), 3000
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-4, 1e9, 999_999_999.0, 1e16, 5e-324, 0.1, 100.0]
    table = pd.DataFrame(
        {
            "wide": rng.normal(size=row_count) * 10.0 ** rng.integers(-20, 20, row_count),
            "round": rng.integers(-9, 9, row_count) * 10.0 ** rng.integers(-8, 18, row_count),
            "special": np.resize(special, row_count),
            "count": rng.integers(-(2**62), 2**62, row_count),
            "text": np.resize(np.array(["a,b", 'say "x"', None, "", "Zoë", "=1", " 007"], object), row_count),
        }
    )
    mo.write_csv([table[:5], table[5:]], tmp_path / "t.csv", missing=missing)
    expected = table.replace({"text": {"=1": "'=1"}}).to_csv(index=False, lineterminator="\n", na_rep=missing)
    assert (tmp_path / "t.csv").read_text(encoding="utf-8").split("\n") == expected.split("\n")
