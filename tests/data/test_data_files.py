"""File formats, dialects, encodings, filters and dates."""

import csv
import datetime
import io
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from monro.data import limits, load_table, read, read_table_chunks, row_parser
from monro.errors import DataError

HEADER = ["ID", "TIME", "AMT", "DV", "WT", "SEX"]
ROWS = [
    [1, 0, 1000, None, 70.5, "M"],
    [1, 0.5, None, 1.234, 70.5, "M"],
    [1, 12, None, -0.25, 70.5, "M"],
    [2, 0, 2500, None, 61, "F"],
    [2, 2, None, 1234.5, 61, "F"],
]
CLEAN = "".join(",".join("." if cell is None else str(cell) for cell in row) + "\n" for row in [HEADER, *ROWS])
HEADER_LINE, BODY = CLEAN.split("\n", 1)
DECIMAL_COMMAS = CLEAN.replace(",", ";").replace(";.", ";").replace(".", ",")
ALIGNED = "".join("".join(cell.rjust(9) for cell in line.split(",")) + " \n" for line in CLEAN.splitlines())


def format_lines(template, text=CLEAN):
    return "".join(template.format(line) + "\n" for line in text.splitlines())


VARIANTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": ("Étude µ\n" + CLEAN).encode("cp1252"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": DECIMAL_COMMAS,
    "thousands points": DECIMAL_COMMAS.replace("1000", "1.000").replace("1234,5", "1.234,5"),
    "thousands spaces": DECIMAL_COMMAS.replace("1000", "1\u00a0000").replace("2500", "2 500"),
    "thousands commas": CLEAN.replace("1000", '"1,000"').replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": format_lines('"{}"', DECIMAL_COMMAS.replace(";", '","')),
    "tabs and decimal commas": DECIMAL_COMMAS.replace(";", "\t"),
    "tabs and spaces in cells": format_lines("{}\t3 mg").replace("3 mg", "Dose arm", 1).replace(",", "\t"),
    "aligned": ALIGNED,
    "aligned with tabs": CLEAN.replace(",", "\t")
    .replace("\t0", "\t\t0")
    .replace("\t2", "\t\t2")
    .replace("\t1", "\t\t1"),
    "aligned, # header": "#" + ALIGNED,
    "aligned, C header": "C" + ALIGNED + "C 2 3 . 9 61 F\n",
    "nonmem table": "TABLE NO.  1\n" + ALIGNED + "TABLE NO.  1\n" + ALIGNED.splitlines()[0],
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": format_lines('"{}"', CLEAN.replace(",", '", "')),
    "trailing commas": format_lines("{},") + ",,,,,,\n,,\n",
    "row names": '"",' + format_lines("7,{}").removeprefix("7,"),
    "row names with no heading": HEADER_LINE + "".join(f'\n"{n}",{row}' for n, row in enumerate(BODY.split(), 1)),
    "the header again": CLEAN.replace("\n2,0", f"\n{HEADER_LINE.lower()}\n2,0"),
    "NA": CLEAN.replace(",.", ",NA"),
    "spellings of numbers": CLEAN.replace("1000", "1D3").replace("2500", "+2.5E+03").replace("-0", "\u2212"),
    "lower case": HEADER_LINE.lower() + "\n" + BODY,
    "synonyms and units": "Subject,Time (h),Amount [mg],Conc (mg/L),Wt (kg),Sex\n" + BODY,
    "title": "Study 12, ID and time of samples\nDate,2024-01-31\nRows,5\n\n" + CLEAN,
    "comment that lists the names": "# ID,TIME,AMT,DV,SEX,WT\n" + CLEAN,
    "spaces in the header only": "# " + HEADER_LINE.replace(",", " ") + "\n" + BODY,
    "row counter of SAS": "Obs,ID,TIME,AMT,CONC,WT,SEX\n"
    + "".join(f"{n},{row}\n" for n, row in enumerate(BODY.split(), 1)),
    "C column at the end": f"{HEADER_LINE},C\n" + format_lines("{},", BODY) + "2,3,.,9,61,F,C\n",
    "C column of categories": f"C,{HEADER_LINE}\n" + format_lines("Control,{}", BODY).replace("Control", "Drug", 1),
    "a second column of time": format_lines("{},5").replace("SEX,5", "SEX,Time (days)"),
    "numbers above the header": "Study 12 2024,,,,,\n1,2,3,4,5,6\n" + CLEAN + "31 Jan 2024\n",
    "statistics below": CLEAN + "Mean,3,.,400,66,\nSD,5,.,700,5,\n",
    "separator line": "sep=;\n" + DECIMAL_COMMAS,
    "units row": f"{HEADER_LINE}\n,h,mg,mg/L,kg,\n{BODY}",
    "comments and blank lines": CLEAN.replace(
        "\n2,0", '\n\n  \n# a "note, with, many, commas, in, it, 1\n#2,1,.,9,61,F\n2,0'
    ),
    "footer": CLEAN + "Total,14.5,3500,1235,,\n\nSource: the laboratory\n",
    "C column": f"C,A title,,\nC,{HEADER_LINE}\n" + format_lines(".,{}", BODY) + "C,2,3,.,BLQ,61,F\n",
    "unused column": format_lines("{},x").replace(",x", ",NOTE", 1).replace(",x", ',"two\nlines; 1,2"', 1),
    **{f"{mark}ID": mark + CLEAN for mark in ("#", "# ", "@", "C ", "C")},
}


def assert_matches_study(data):
    assert data.ids == ("1", "2")
    assert (data.time.tolist(), data.amount.tolist()) == ([0, 0.5, 12, 0, 2], [1000, 0, 0, 2500, 0])
    assert_array_equal(data.dv, [np.nan, 1.234, -0.25, np.nan, 1234.5])
    assert data.covariate("WT").tolist() == [70.5, 70.5, 70.5, 61, 61]
    assert (data.labels("SEX").levels, data.labels("SEX").codes.tolist()) == (("F", "M"), [1, 1, 1, 0, 0])


@pytest.fixture(params=["one block", "many blocks"])
def block_size(request, monkeypatch):
    """Run a test once normally, and once with Arrow's input split into blocks, as that of a large file is."""
    if request.param == "many blocks":
        monkeypatch.setattr(row_parser, "_MIN_BLOCK_BYTES", 0)


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variants_give_same_records(read_text, block_size, name):
    assert_matches_study(read_text(VARIANTS[name]))


@pytest.mark.parametrize("cell", ["x", '"two\nlines"'])
def test_line_numbers_include_titles_comments_and_blank_lines(read_text, block_size, cell):
    data = read_text(f"Title\n\nID,DV,NOTE\n# one\n# two\n1,1,{cell}\n\n1,2,\n#\n1,3,\n")
    assert data.line.tolist() == ([6, 8, 10] if cell == "x" else [6, 9, 11])
    assert {note.topic: note.lines for note in data.notes}["comment"][:2] == [4, 5]


@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 9999).map(lambda n: n / 1000), max_size=9
    ),
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|."]),
    st.sampled_from([0, 2**20]),
)
def test_floats_round_trip_exactly(read_text, values, marks, min_block_bytes):
    values = [*values, 0.5]
    text = "ID;DV\n" + "".join(f"1;{value!r}\n" for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_parser, "_MIN_BLOCK_BYTES", min_block_bytes)
        assert read_text(text.translate(str.maketrans(";.", marks))).dv.tolist() == values


@given(st.lists(st.sampled_from([*'012,,,;.. \t\n\n\n"#C-:e', "ID,TIME,AMT,DV\n", "1,0,5,.\n"]), max_size=30))
def test_result_does_not_depend_on_block_size(read_text, pieces):
    results = []
    for min_block_bytes in (0, 2**20):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(row_parser, "_MIN_BLOCK_BYTES", min_block_bytes)
            try:
                results.append(read_text("ID,TIME,AMT,DV\n" + "".join(pieces)).fingerprint())
            except DataError as error:
                results.append(str(error))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,TIME,AMT,DV|1,0,100,.|1,1,.,5|ID,TIME,DV,AMT|2,0,.,100|2,1,4,.", "line 4.*other columns"),
        ('ID,TIME,DV,NOTE|",0,1,x|",1,5,x|1,3,2,5"', "line 2.*quotation mark"),
        ("ID,TIME,AMT,RATE,DV|1,0,100,0,.|1,1,.,10,.|1,2,.,.,5", "line 3.*needs its amount"),
    ],
)
def test_inconsistent_file_raises_data_error(read_text, block_size, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text.replace("|", "\n"))


@given(
    st.lists(
        st.lists(st.text('ab ,"\n', max_size=5).filter(lambda cell: cell.strip() != '"'), min_size=2, max_size=2),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cells_and_line_numbers_match_csv_writer(read_text, rows, quoting):
    text, expected_lines = io.StringIO(), []
    writer = csv.writer(text, lineterminator="\n", quoting=quoting)
    writer.writerow(["ID", "DV", "A", "B"])
    for row in rows:
        expected_lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([1, 2, *row])
    data = read_text(text.getvalue())
    assert data.line.tolist() == expected_lines
    cells = [[data.columns[heading].format_cell(index) for heading in "AB"] for index in range(len(rows))]
    assert cells == [[cell.strip() or "." for cell in row] for row in rows]


@pytest.mark.parametrize("separator", [",", " "])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,BLQ,x", "line 6 .*DV holds 'BLQ'"),
        ("1,1e999,x", "line 6 .*DV holds '1e999'"),
        ("1,3,x,y", "line 6: the row has 4 cells.*'y'"),
        ('1,3,"x', "line 6: .*no closing quotation mark"),
        ('1,"3"5,x', "line 6: .*no closing quotation mark"),
        ('1,3,"\n1,4,x"', "line 6: a quotation mark opens a cell"),
    ],
)
def test_errors_have_line_numbers_after_quoted_newlines(read_text, block_size, separator, row, message):
    text = f'ID,DV,NOTE\n1,1,"two\n\nnewlines"\n1,2,5"\n{row}\n1,5,x\n'
    with pytest.raises(DataError, match=message):
        read_text(text.replace(",", separator))


def test_text_outside_the_sampled_lines_is_reported(read_text):
    with pytest.raises(DataError, match=r"line 1003 .*DV holds 'BLQ'"):
        read_text("ID,DV\n" + "1,2.5\n" * 1001 + "1,BLQ\n" + "1,2.5\n" * 20_000)


def test_numeric_labels_keep_their_text(tmp_path):
    (tmp_path / "arms.csv").write_text("ARM,OUTCOME\n01,1\n1.10,0\n1.1,1\n")
    assert load_table(tmp_path / "arms.csv").parse_labels("ARM").levels == ("01", "1.10", "1.1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encoding_is_detected(read_text, encoding):
    content = "ID,DV\nJosé,1.5\nJosè,2\n".encode(encoding)
    assert read_text(content).ids == ("José", "Josè")
    (chunk,) = read_table_chunks(io.BytesIO(content), "rows")
    assert chunk.parse_labels("ID").levels == ("José", "Josè")


@pytest.mark.parametrize("head", [b"ID,DV\n", b"\xef\xbb\xbfID,DV\n", b"ID,DV\n" + b"# ASCII only\n" * 6000], ids=len)
def test_bytes_outside_utf8_keep_ids_distinct(read_text, head):
    data = read_text(head + b"A\xe9,1\nA\xe8,2\nA\x81,3\nA\x8d,4\n")
    assert (len(data.ids), data.dv.tolist()) == (4, [1, 2, 3, 4])


def test_censored_rows_excluded_by_mdv_warn(read_text):
    data = read_text("ID,TIME,AMT,DV,MDV,CENS\n1,0,100,.,1,0\n1,1,.,5,0,0\n1,2,.,1,0,1\n1,3,.,1,1,1\n")
    assert [note.lines for note in data.notes if note.topic == "unscored_cens"] == [[5]]


def test_consistent_units_are_accepted_and_missing_value_codes_warn(read_text):
    data = read_text("ID,Time (hr),AMT,TINF (hours),DV\n1,0,100,2,.\n1,1,.,.,-99\n1,2,.,.,5\n")
    assert data.duration.tolist() == [2, 0, 0]
    assert [note.lines for note in data.notes if note.topic == "missing_code"] == [[3]]


def test_ragged_rows_keep_order_and_line_numbers(read_text, block_size):
    data = read_text("ID,TIME,DV,WT\n1,0,1,70\n1,1,2\n\n1,2,3,70,,\n1,3,4\n1,4,5,70\nEnd of export\n")
    assert (data.dv.tolist(), data.line.tolist()) == ([1, 2, 3, 4, 5], [2, 3, 5, 6, 7])
    assert [note.lines for note in data.notes if note.topic == "short_rows"] == [[3, 6]]


@pytest.mark.parametrize("header_text", ["", "a;b\n", "a;b\n-;[kg]\n"])
@pytest.mark.parametrize("separator", [";", "\t", " ", "|"])
def test_two_columns_of_decimal_commas_are_not_split_at_the_commas(header_text, separator):
    text = (header_text + "5,13;38,11\n4,5;-7,25\n").replace(";", separator)
    (chunk,) = read_table_chunks(io.BytesIO(text.encode()), "rows")
    assert list(chunk.cells) == (["a", "b"] if header_text else ["column 1", "column 2"])
    assert [chunk.parse_column(heading).numbers.tolist() for heading in chunk.cells] == [[5.13, 4.5], [38.11, -7.25]]


@pytest.mark.parametrize("text", [b"2024-01-05;5,13\n2024-01-06;-4,5\n", b"north\t5,13\nsouth\t-4,5\n"])
def test_labelled_series_without_header_keeps_decimal_commas(text):
    (chunk,) = read_table_chunks(io.BytesIO(text), "rows")
    assert chunk.parse_column("column 2").numbers.tolist() == [5.13, -4.5]


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        (b'"","a","b"\n"1",0.1,0.5\n"2",0.2,0.6\n', ["column 1", "a", "b"]),
        (b",a,b\n0,0.1,0.5\n1,0.2,0.6\n", ["column 1", "a", "b"]),
        (b"step,a,b\n0,,0.5\n1,0.2,0.6\n", ["step", "a", "b"]),
        (b"step,a,b\n,h,mg\n0,0.1,0.5\n1,0.2,0.6\n", ["step", "a", "b"]),
    ],
)
def test_header_is_found_beside_empty_cells(text, headings):
    (chunk,) = read_table_chunks(io.BytesIO(text), "rows")
    assert (list(chunk.cells), chunk.parse_column("b").numbers[-2:].tolist()) == (headings, [0.5, 0.6])


def test_chunks_drop_blank_lines_and_do_not_split_quoted_cell(block_size):
    text = b'a,b,note\n1,2,\n3,4,"two\nlines"\n,,\n# remark\n\nNaN,NaN,\n5,6,\n'
    assert [line for chunk in read_table_chunks(io.BytesIO(text), "rows", chunk_rows=2) for line in chunk.line] == [
        2,
        3,
        8,
        9,
    ]


def test_decimal_mark_is_detected_after_head(read_text):
    assert read_text("ID;DV\n" + "1;5\n" * 3000 + "1;1,234\n1;2,5\n" * 50).dv[-2:].tolist() == [1.234, 2.5]


@pytest.mark.parametrize(("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)])
def test_ambiguous_number_requires_decimal_option(read_text, block_size, cell, point, comma):
    text = f"ID;DV\n1;{cell}\n"
    with pytest.raises(DataError, match=f"line 2.*{cell}.*--decimal"):
        read_text(text)
    assert (read_text(text, decimal=".").dv[0], read_text(text, decimal=",").dv[0]) == (point, comma)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        (HEADER_LINE + "\n", "no rows of data"),
        (BODY, "no header row.*--names"),
        (CLEAN.replace("1234.5", "1234,5"), "line 6: the row has 7 cells"),
        (ALIGNED.replace("1234.5", ""), "line 6.*write '.'"),
        (CLEAN.replace(",M", ',"M', 1), "line 2.*quotation"),
        (CLEAN + "2;3;.;1.5;61;F\n", "line 7.*another separator"),
        (BODY[:-1].replace("\n", f"\n{HEADER_LINE}\n", 1), "line 1.*above the header"),
        (CLEAN + "C2,3,.,1,61,F\n", "line 7.*--comment C"),
        ("DV,ID\n1,1\n#DIV/0!,1\n", "line 3.*#DIV/0!"),
        (b"\x1f\x8b\x08\0\0\0\0", "cannot be decompressed"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0", "not text"),
        (b"\xd0\xcf\x11\xe0", "xls"),
        (b"PK\x03\x04 cut short", "xlsx"),
        (b"PAR1 cut short", "Parquet"),
    ],
)
def test_unreadable_file_raises_error_with_cause(read_text, block_size, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("limit", "unit"), [("BYTES", "bytes"), ("ROWS", "rows"), ("COLUMNS", "columns"), ("CELLS", "cells")]
)
def test_size_limits_are_enforced(read_text, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, f"MAX_{limit}", 4)
    with pytest.raises(DataError, match=f"above the limit of 4 {unit}"):
        read_text(CLEAN)


def test_names_mapping_and_drop(read_text):
    assert_matches_study(read_text(BODY, names=HEADER_LINE))
    assert_matches_study(read_text("A title\nA,B,C,D,WT,SEX\n" + BODY, names=HEADER[:4]))
    renamed = "who,hours,given,level,mass,SEX\n" + BODY
    assert_matches_study(
        read_text(renamed, columns=dict(zip(HEADER, ["Who", "hours", "given", "level", "mass"], strict=False)))
    )
    assert_matches_study(read_text(format_lines("{},Dose,Conc", BODY), names=HEADER_LINE))
    assert_matches_study(read_text(CLEAN + "C2,3,.,1,61,F\n", comment="C"))
    assert read_text("ID,DV,LNDV 1,1,0", columns={"dv": "lndv"}).dv.tolist() == [0]
    dropped = read_text("ID,TIME,AMT,L2,RATE 1,0,5,1,80", drop=["l2", "rate"])
    assert (dropped.rate.tolist(), dropped.covariate("RATE").tolist()) == ([0], [80])
    with pytest.raises(DataError, match=r"no reading option 'seperator'. Did you mean 'separator'"):
        read_text(CLEAN, seperator=";")


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({"ignore": "DV=BLQ"}, [2, 3, 5, 6]),
        ({"keep": "dvid==1"}, [2, 3, 5, 6]),
        ({"ignore": "DVID.NE.1"}, [2, 3, 5, 6]),
        ({"ignore": ["ID=007"]}, [5, 6]),
        ({"keep": ["WT>=60", "SEX=f|x"]}, [5, 6]),
        ({"ignore": ["DVID=2", "TIME > 1.5"]}, [2, 3, 5]),
    ],
)
def test_filters_run_before_any_cell_is_checked(read_text, options, lines):
    text = "ID,TIME,AMT,DV,DVID,WT,SEX 007,0,9,.,.,70,M 007,1,.,5,1,70,M 007,1,.,BLQ,2,70,M"
    text += " 7,0,9,.,0,60,F 7,2,.,4,1.0,60,F"
    assert read_text(text, **options).line.tolist() == lines


@pytest.mark.parametrize(
    ("condition", "ids"), [('GROUP="age<65"', ["1"]), ("GROUP='age<65'|'age>=65'", ["1", "2"]), ("GROUP=5'", ["3"])]
)
def test_filter_matches_labels_that_contain_operators_or_quotes(condition, ids):
    columns = {"ID": [1, 2, 3], "TIME": [0, 0, 0], "DV": [1, 2, 3], "GROUP": ["age<65", "age>=65", "5'"]}
    assert list(read(columns, keep=condition).ids) == ids


@pytest.mark.parametrize("condition", ["WT", "WT>heavy", "SEX>1", "AGE=1", "WT>1 and WT<9", "WT>0"])
def test_invalid_filter_raises_data_error(read_text, condition):
    with pytest.raises(DataError, match=r"filter|no column AGE"):
        read_text(CLEAN, ignore=condition)


def test_tables_in_memory_and_parquet(tmp_path):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    frame = pd.DataFrame(columns)
    frame.to_parquet(tmp_path / "study.parquet")
    for source in (
        columns,
        frame,
        frame.convert_dtypes(),
        frame.astype({"SEX": "category", "ID": float}),
        frame.set_index(["ID", "TIME"]),
        pd.read_csv(io.StringIO(CLEAN)),
        pd.read_csv(io.StringIO(VARIANTS["C column"]), skiprows=1),
        pl.DataFrame(columns, strict=False),
        tmp_path / "study.parquet",
    ):
        data = read(source)
        assert_matches_study(data)
        assert read(data) is data
    frame.loc[1, "DV"] = 5  # The data set has its own copy.
    assert_matches_study(data)
    with pytest.raises(DataError, match="'DV' has 1 rows"):
        read({"ID": [1, 2], "DV": [1]})


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_sheets_formulas_and_dates(tmp_path):
    path = tmp_path / "study.xlsx"
    data = read(write_workbook(path, notes=[["Read me"]], pk=[["Study 12"], [], HEADER, *ROWS]))
    assert_matches_study(data)
    assert data.line.tolist() == [4, 5, 6, 7, 8]
    with pytest.raises(DataError, match=r"several sheets.*--sheet"):
        read(write_workbook(path, old=[HEADER, ROWS[0]], new=[HEADER, *ROWS]))
    assert_matches_study(read(path, sheet="new"))
    with pytest.raises(DataError, match="B2 holds a formula"):
        read(write_workbook(path, pk=[["ID", "DV"], [1, "=1+1"]]))
    days = [
        [1, datetime.datetime(2024, 2, 28), datetime.time(8), 1],
        [1, datetime.date(2024, 3, 1), datetime.time(9, 30), 1],
    ]
    assert read(write_workbook(path, pk=[["ID", "DATE", "TIME", "DV"], *days])).time.tolist() == [0, 49.5]


@pytest.mark.parametrize(
    "text",
    [
        "ID,TIME 1,9:15 1,38:40",
        "ID,DATE,TIME 1,2024-02-29,09:15 1,2024-03-01,14:40:00",
        "ID,DATE,TIME 1,29.02.2024,9:15 1,01.03.2024,14:40",
        "ID,DATE,TIME 1,12/31/99,9:15AM 1,1/1/00,2:40PM",
        "ID,DAT1,TIME 1,01/02/2024,9.25 1,02/02/2024,14:40",
        "ID,DATE,TIME 1,45351,9:15 1,45352,14:40",
        "ID,DATE,TIME 1,20240229,9:15 1,20240301,14:40",
        "ID,DATE,TIME\n1,29-Feb-2024,9:15\n1,1 March 2024,14:40\n",
        'ID,TIME,DV\n1,"Feb 29, 2024 9:15 am",5\n1,"Mar 1, 2024 2:40 pm",4\n',
        "ID,TIME 1,2024-03-30T09:15+01:00 1,2024-03-31T15:40+02:00",
    ],
)
def test_clock_times_become_hours_since_the_first_row(read_text, text):
    data = read_text(text)
    assert_allclose(data.time, [0, 29 + 25 / 60], rtol=1e-15)
    assert_array_equal(data.covariate("time"), data.time)


def test_timestamps_in_tables():
    frame = pd.DataFrame({"ID": 1, "TIME": pd.to_datetime(["2024-03-30 09:00", "2024-03-31 09:30"])})
    assert read(frame).time.tolist() == read(pl.from_pandas(frame)).time.tolist() == [0, 24.5]
    assert read(frame.assign(TIME=frame.TIME.dt.tz_localize("+02:00"))).time.tolist() == [0, 24.5]
    assert read(frame.assign(TIME=frame.TIME - frame.TIME[0])).time.tolist() == [0, 24.5]


def test_clock_time_origin_moves_at_reset(read_text):
    data = read_text("ID,TIME,EVID,AMT,II,ADDL 1,8:00,1,9,0:30,1 1,9:00,0,.,.,. 1,20:00,4,9,.,. 1,20:30,0,.,.,.")
    assert (data.time.tolist(), data.interval[0]) == ([0, 1, 0, 0.5], 0.5)


def test_ambiguous_dates_and_times_need_an_option(read_text):
    text = "ID,DATE,TIME 1,01/02/2023,8:00 1,01/03/2023,8:00"
    with pytest.raises(DataError, match=r"line 3.*01/03/2023.*--date-order"):
        read_text(text)
    assert read_text(text, date_order="dmy").time[1] == 28 * 24
    assert read_text(text, conventions="nonmem").time[1] == 24
    text = "ID,DATE,TIME 1,2024-01-01,8 1,2024-01-02,9"
    with pytest.raises(DataError, match="hour of that day, or the time elapsed"):
        read_text(text)
    assert read_text(text, date_order="ymd").time.tolist() == [0, 25]
    assert read_text(text, drop="DATE").time.tolist() == [8, 9]
    assert read_text(text + "6").time.tolist() == [8, 96]
    with pytest.raises(DataError, match="Past midnight"):
        read_text("ID,TIME,DV 1,22:00,1 1,02:00,1")
    with pytest.raises(DataError, match=r"line 3.*2023-02-29"):
        read_text("ID,DATE,TIME 1,2023-02-28,8:00 1,2023-02-29,8:00")


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("Sensor 4\nx;y\n1,5;2\n3;4,25\n5;6\n", ["x", "y"]),
        ("1.5 2\n3 4.25\n5 6\n", ["column 1", "column 2"]),
        ("x\n1,5\n2\n3\n4,25\n5\n6\n", ["x"]),
    ],
)
def test_numeric_table_is_read_in_chunks(text, headings):
    chunks = list(read_table_chunks(io.BytesIO(text.encode()), "standard input", chunk_rows=2))
    assert [list(chunk.cells) for chunk in chunks] == [headings] * len(chunks)
    values = [np.column_stack([chunk.parse_column(heading).numbers for heading in headings]) for chunk in chunks]
    assert np.concatenate(values).ravel().tolist() == [1.5, 2, 3, 4.25, 5, 6]
    assert chunks[-1].line[-1] == text.count("\n")


@pytest.mark.parametrize("copies", [1, 5000])
def test_reading_text_imports_no_pandas_or_arrow_compute(tmp_path, copies):
    (tmp_path / "study.csv").write_text("ID,TIME,DV,SEX\n" + "1,0.5,1.25,M\n1,2,.\n1,3,.,M\n" * 5 * copies)
    code = "import sys, monro.data as d; d.read('study.csv'); print([*{*sys.argv[1:]} & {*sys.modules}])"
    command = [sys.executable, "-c", code, "pandas", "pyarrow.compute", "scipy"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "[]"


@pytest.mark.parametrize("cell", ["007", "010", "9007199254740991", "18446744073709551621", "9" * 40, "\u0663"])
def test_digit_column_keeps_values(cell):
    data = read({"ID": ["1", "2"], "DV": [1, 2], "CODE": ["5", cell]})
    assert data.covariate("CODE").tolist() == [5, float(cell)]


@pytest.mark.parametrize("row", ["1,2.5\n", "1,.\n", "A-01,8\n", "1,0\n"])
def test_utf8_after_long_ascii_head_is_decoded(read_text, row):
    assert read_text("ID,DV\n" + row * 20_000 + "José,1\n").ids[-1] == "José"


def test_stream_that_starts_with_ascii_is_utf_8():
    (chunk,) = read_table_chunks(io.BytesIO(("ID,X\n" + "A,1\n" * 20_000 + "é,2\n").encode()), "rows")
    assert set(chunk.parse_labels("ID").levels) == {"A", "é"}
