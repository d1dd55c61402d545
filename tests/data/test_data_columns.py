"""Column roles, occasions, and what remains of filtered rows."""

import json
import pickle

import pytest

import monro as mo
from monro.data import read
from monro.errors import DataError


def test_names_accept_input_synonyms(read_text):
    names = "$INPUT ID DAT1=DROP TIME DOSE = AMT DV=DROP DV=LNDV INF=RATE FLAG=MDV SS=SKIP"
    text = "1,1/2/24,8:00,100,.,.,50,1,1 1,2/2/24,9:00,.,9,2.2,.,0,0 1,2/2/24,10:00,.,8,2.1,.,1,0"
    data = read_text(text, names=names, conventions="nonmem")
    assert (data.time.tolist(), data.dv[data.observed].tolist()) == ([0, 25, 26], [2.2])
    assert (data.amount[0], data.rate[0], data.steady[0], data.covariate("DOSE")[0]) == (100, 50, 0, 100)
    assert read_text("1,1/1/24,8 1,1/2/24,10", names="ID DATE=DROP TIME", date_order="mdy").time.tolist() == [0, 26]
    assert read_text("1,1/2/24,8 1,2/2/24,10", names="ID WHEN=DAT1 TIME").time.tolist() == [0, 26]
    with pytest.raises(DataError, match="PCMT is not supported"):
        read_text("1,5,1", names="ID DV PAIR=PCMT")
    with pytest.raises(DataError, match="'DV='"):
        read_text("1,5", names=["ID", "DV="])


def test_names_between_commas_may_contain_spaces(read_text):
    data = read_text("1,2,3,4,5", names="ID, Time (h),Study Period,WT DV")
    assert list(data.columns) == ["ID", "Time (h)", "Study Period", "WT", "DV"]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("AMTT", "AMT"), ("RAET", "RATE"), ("MVD", "MDV"), ("ADL", "ADDL"), ("CENZ", "CENS"), ("duration", "DUR")],
)
def test_misspelt_role_is_rejected_with_nearest_name(name, nearest):
    table = {"ID": [1], "X": [3]}
    with pytest.raises(DataError, match=f"no column role '{name.upper()}'. Did you mean '{nearest}'"):
        read(table, columns={name: "X"})
    assert read(table, columns={name: "X"}, drop="X").covariate(name).tolist() == [3]


@pytest.mark.parametrize("name", ["WT", "RACE", "ALT", "AGE", "TAD", "OCC", "DOSE", "AMT2", "CRCL", "SEX", "ADA"])
def test_covariate_names_can_be_mapped(name):
    assert read({"ID": [1], "X": [3]}, columns={name: "X"}).covariate(name).tolist() == [3]


@pytest.mark.parametrize("name", ["NTIME", "LDV", "PID", "TYPE", "MAT", "CENT"])
def test_names_derived_from_a_role_are_covariates(name):
    table = {"ID": [1], "X": [3]}
    for options in ({"columns": {name: "X"}}, {"names": ["ID", name]}):
        assert read(table, **options).covariate(name).tolist() == [3]


@pytest.mark.parametrize(("name", "nearest"), [("RAET", "RATE"), ("MVD", "MDV"), ("ADLL", "ADDL"), ("EVD", "EVID")])
def test_misspelt_role_in_names_is_rejected(read_text, name, nearest):
    names = f"ID,TIME,AMT,{name}"
    with pytest.raises(DataError, match=f"Did you mean '{nearest}'.*--drop {name}"):
        read_text("1,0,100,1 1,2,0,0", names=names)
    for header, options in (("", {"drop": name}), ("", {"conventions": "nonmem"}), (f"{names} ", {})):
        assert read_text(f"{header}1,0,100,1 1,2,0,0", names=names, **options).covariate(name).tolist() == [1, 0]


@pytest.mark.parametrize("names", ["id time, dv wt", "$INPUT ID TIME ; time in h\n DV WT"])
def test_names_in_one_letter_case_are_split_at_spaces(read_text, names):
    assert read_text("1,2,3,4", names=names).covariate("WT").tolist() == [4]


def test_evid_4_starts_an_occasion_in_monolix(read_text):
    text = "ID,TIME,EVID,AMT,X 1,0,4,9,1 1,2,0,0,1 1,0,4,9,1 1,2,0,0,1 2,0,1,9,1 2,5,4,9,1 2,9,4,9,2"
    assert read_text(text, conventions="monolix").covariate("OCC").tolist() == [1, 1, 2, 2, 1, 2, 3]
    nested = read_text(text.replace("X", "OCC"), conventions="monolix")
    assert nested.covariate("OCC").tolist() == [1] * 6 + [2]
    assert nested.covariate("OCCevid").tolist() == [1, 1, 2, 2, 1, 2, 3]
    assert "OCCevid" not in read_text(text).columns


def test_column_mapped_to_dose_can_be_the_amount(read_text):
    assert read_text("ID,TIME,X,DV 1,0,100,. 1,1,.,5", columns={"DOSE": "X"}).amount.tolist() == [100, 0]


def test_unknown_option_is_rejected_with_a_dataset():
    with pytest.raises(DataError, match="Did you mean 'ignore'"):
        read(read({"ID": [1]}), ignor=None)


def test_monolix_column_types_have_their_roles(read_text):
    header = "ID,TIME,AMOUNT,OBSERVATION,Steady State,INTERDOSE_INTERVAL,ADDITIONAL DOSES,ADMINISTRATION ID"
    rows = "1,0,100,.,1,12,2,2,0,0\n1,1,.,4,.,.,.,.,1,0\n1,2,.,3,.,.,.,.,0,1\n1,3,.,2,.,.,.,.,0,.\n"
    data = read_text(f"{header},IGNORED OBSERVATION,IGNORED LINE\n{rows}")
    assert (data.steady[0], data.interval[0], data.additional[0], data.route.levels) == (1, 12, 2, ("2",))
    assert (data.line.tolist(), data.observed.tolist()) == ([2, 3, 5], [False, False, True])
    assert read({"ID": [1], "TIME": [0], "AMT": [9], "X": [2]}, columns={"Infusion rate": "X"}).rate.tolist() == [2]


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("EVID", "1,1 0,. 4,. 0,2", [1, 1, 2, 2]),
        ("EVID", "1,1 0,. 4,. 0,.", [1, 1, 1, 1]),
        ("EVID", "1,. 0,. 4,. 0,2", [2, 2, 2, 2]),
        ("OCC", "1,. 1,0 2,. 2,1", [0, 0, 1, 1]),
        ("Occasion 1", "1,. .,0 2,. .,1", [0, 0, 1, 1]),
        ("Period", "A,5 A,. B,. C,6", [5, 5, 5, 6]),
        ("SITE", "1,. 1,0 2,. 2,1", [0, 0, 0, 1]),
    ],
)
def test_covariate_gaps_are_filled_within_period_and_occasion(read_text, header, rows, expected):
    body = "".join(f"1,{time},{9 * (1 - time % 2)},{row}\n" for time, row in enumerate(rows.split()))
    data = read_text(f"ID,TIME,AMT,{header},FORM\n{body}")
    labels = data.labels("FORM")
    assert data.covariate("FORM").tolist() == [int(labels.levels[code]) for code in labels.codes] == expected


@pytest.mark.parametrize(
    ("rows", "lines", "evid"),
    [
        # Blocks of endpoints, in occasions that do not overlap and in occasions that do.
        ("0,9,.,1 24,.,4,1 48,9,.,2 50,.,4,2 24,.,9,1 50,.,9,2", [2, 3, 6, 4, 5, 7], [1, 0, 0, 1, 0, 0]),
        ("0,9,.,1 24,.,4,1 0,9,.,2 2,.,4,2 12,.,9,1 1,.,9,2", [2, 6, 3, 4, 7, 5], [1, 0, 0, 4, 0, 0]),
        ("48,9,.,2 50,.,4,2 0,9,.,1 24,.,4,1", [4, 5, 2, 3], [1, 0, 1, 0]),
        ("0,9,.,1 24,.,4,1 2,.,4,2 0,9,.,2", [2, 3, 5, 4], [1, 0, 4, 0]),
        # The trough that ends an occasion precedes the dose that starts the next.
        ("0,9,.,1 24,.,4,1 24,9,.,2 26,.,4,2", [2, 3, 4, 5], [1, 0, 1, 0]),
        ("0,9,.,1 24,9,.,2 48,9,.,1", [2, 3, 4], [1, 1, 1]),
    ],
)
@pytest.mark.parametrize(("heading", "columns"), [("OCC", {}), ("Occasion 1", {}), ("Arm visit", {"OCC": "Arm visit"})])
def test_monolix_washout_separates_only_overlapping_occasions(read_text, rows, lines, evid, heading, columns):
    text = f"ID,TIME,AMT,Y,{heading}\n" + "".join(f"1,{row}\n" for row in rows.split())
    data = read_text(text, conventions="monolix", columns=columns)
    assert (data.line.tolist(), data.evid.tolist()) == (lines, evid)


def test_monolix_occasion_that_restarts_is_rejected(read_text):
    with pytest.raises(DataError, match=r"line 5.*own number"):
        read_text("ID,TIME,AMT,Y,OCC 1,0,9,.,1 1,0,9,.,2 1,8,.,4,2 1,0,9,.,1", conventions="monolix")


def test_sd_of_occasion_column_with_a_space_is_resolved():
    @mo.model
    def constant(level=mo.Normal(5, sd=1, between={"Study Period": 0.2})):
        return level

    assert constant.resolve_name("sd( level | Study Period )") == "sd(level|Study Period)"
    assert constant.starting_at({"sd(level|Study Period)": 0.5}).starts["sd(level|Study Period)"] == 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"ignore": "CONSENT=0"},
        {"ignore": "ID=W-4711"},
        {"ignore": "NAME=Zelda|Nobody"},
        {"keep": "MRN.NE.987654"},
        {"keep": "ID=A|B"},
    ],
)
def test_dataset_contains_nothing_of_filtered_rows(read_text, options):
    data = read_text("ID,NAME,MRN,CONSENT,DV A,Ann,1,1,5 W-4711,Zelda,987654,0,6 B,Bob,2,1,7", **options)
    assert data.ids == ("A", "B")
    contents = (json.dumps(data.to_arrays()[0]).encode(), pickle.dumps(data), str(data.audit).encode())
    assert not [text for text in (b"W-4711", b"Zelda", b"987654") if any(text in content for content in contents)]


def test_stored_subset_contains_no_text_of_other_subjects(read_text):
    header, _ = read_text("ID,NAME,DV A,Ann,5 Z,Zelda,6").take([0]).to_arrays()
    assert "Zelda" not in json.dumps(header)
