"""Rows to records: doses, samples, subjects and their order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from monro.errors import DataError

NAN = np.nan


def get_lines_by_topic(data, kind):
    return {note["topic"]: note["lines"] for note in data.audit.to_dict()[kind]}


def test_simultaneous_rows_keep_file_order(read_text):
    text = "ID,TIME,AMT,DV 1,0,100,. 1,12,.,3 1,12,100,. 1,12,.,13"
    data = read_text(text)
    assert data.evid.tolist() == [1, 0, 1, 0]
    assert get_lines_by_topic(data, "differences")["trough"] == [3]
    assert read_text(text, conventions="monolix").line.tolist() == [2, 4, 3, 5]


def test_additional_doses_are_not_expanded_and_ties_warn(read_text):
    data = read_text("ID,TIME,AMT,ADDL,II,DV 1,0,100,2,12,. 1,0,.,.,.,1 1,23,.,.,.,4 1,24,.,.,.,14 1,36,.,.,.,4")
    assert (data.additional.tolist(), data.interval.tolist()) == ([2, 0, 0, 0, 0], [12, 0, 0, 0, 0])
    assert get_lines_by_topic(data, "warnings") == {"addl_tie": [5]}


def test_rows_are_not_sorted_across_reset(read_text):
    data = read_text("ID,TIME,EVID,AMT,DV 1,0,1,100,. 1,2,0,.,8 1,0,4,100,. 1,2,0,.,8")
    assert (data.ids, data.time.tolist(), data.evid.tolist()) == (("1",), [0, 2, 0, 2], [1, 0, 4, 0])


def test_empty_dv_is_not_observed(read_text):
    text = "ID,TIME,DV 1,1,8.2 1,2,. 1,3,6.7"
    data = read_text(text)
    assert (data.observed.tolist(), data.evid.tolist()) == ([True, False, True], [0, 0, 0])
    assert get_lines_by_topic(data, "skipped") == {"empty_dv": [3]}
    assert read_text(text, conventions="nonmem").dv.tolist() == [8.2, 0, 6.7]


def test_dv_is_optional_and_time_is_optional_without_doses(read_text):
    design = read_text("ID,TIME,AMT 1,0,100 1,1,0")
    assert (design.evid.tolist(), design.observed.any()) == ([1, 0], False)
    assert read_text("ID,DV 1,5 1,6").time.tolist() == [0, 0]
    assert read_text("ID,TIME,DV 1,9,1 2,5,1 1,3,0").time.tolist() == [9, 3, 5]


def test_dose_and_observation_on_one_row(read_text):
    text = "ID,TIME,AMT,DV 1,0,100,0.7 1,1,.,5"
    with pytest.raises(DataError, match=r"line 2.*DV holds '0.7'.*--dose-with-dv"):
        read_text(text)
    both = read_text(text, dose_with_dv="both")
    assert (both.evid.tolist(), both.line.tolist(), both.amount.tolist()) == ([1, 0, 0], [2, 2, 3], [100, 0, 0])
    assert_array_equal(both.dv, [NAN, 0.7, 5])
    assert read_text(text, dose_with_dv="dose").observed.tolist() == [False, True]
    assert read_text("ID,TIME,AMT,DV,MDV 1,0,100,0.7,0 1,1,100,5,1").evid.tolist() == [1, 0, 1]
    assert read_text("ID,TIME,AMT,DV,EVID 1,0,100,0.7,1 1,1,100,5,0").amount.tolist() == [100, 0]


def test_dose_column_is_amount_only_if_empty_on_samples(read_text):
    assert read_text("ID,TIME,DOSE,CONC 1,0,25,. 1,2,.,17").amount.tolist() == [25, 0]
    assert read_text("ID,TIME,DOSE,AMT,DV 1,0,25,50,. 1,2,.,.,17").amount.tolist() == [50, 0]
    levels = read_text("ID,TIME,DOSE,DV 1,0,25,0 1,2,25,0 2,0,0,1 2,2,0,1")
    assert not levels.is_dose.any()
    assert levels.covariate("dose").tolist() == [25, 25, 0, 0]


def test_infusion_columns_are_normalised(read_text):
    data = read_text(
        "ID,TIME,AMT,RATE,TINF,SS,II 1,0,0,5,.,1,0 1,1,100,50,2,0,0 1,2,100,.,0:30,0,24 1,3,100,-2,4,3,12 1,4,.,5,2,.,."
    )
    assert data.evid.tolist() == [1, 1, 1, 1, 0]
    assert data.rate.tolist() == [5, 50, 0, -2, 0]
    assert data.duration.tolist() == [0, 0, 0.5, 0, 0]
    assert (data.steady.tolist(), data.interval.tolist()) == ([1, 0, 0, 1, 0], [0, 0, 0, 12, 0])


def test_labels_of_compartments_routes_and_endpoints(read_text):
    data = read_text("ID,TIME,AMT,DV,CMT,ADM,YTYPE 1,0,9,.,depot,2,9 1,1,.,4,2.0,2,0 1,1,.,5,0,.,1")
    assert (data.compartment.levels, data.compartment.codes.tolist()) == (("2", "depot"), [1, 0, -1])
    assert (data.route.levels, data.route.codes.tolist()) == (("2",), [0, -1, -1])
    assert (data.endpoint.levels, data.endpoint.codes.tolist()) == (("0", "1"), [-1, 0, 1])


@pytest.mark.parametrize("rows", ["1,1,9,1 1,1,0.4,2", "1,1,0.4,2 1,1,9,1"])
def test_endpoint_labels_do_not_depend_on_row_order(read_text, rows):
    data = read_text("ID,TIME,DV,DVID " + rows)
    assert dict(zip(np.array(data.endpoint.levels)[data.endpoint.codes], data.dv, strict=True)) == {"1": 9, "2": 0.4}


def test_censoring_codes_and_limits(read_text):
    data = read_text("ID,TIME,DV,CENS,LIMIT 1,1,5,0,0 1,2,1,1,0 1,3,1,1,-Inf 1,4,9,-1,. 1,5,3,.,.")
    assert data.censored.tolist() == [0, 1, 1, -1, 0]
    assert_array_equal(data.limit, [NAN, 0, NAN, NAN, NAN])


def test_ids_keep_text_and_order(read_text):
    ids = ("90210", "7", "A-03", "007", "12345678901234567890", "12345678901234567891", "1.1", "1.10")
    assert read_text("ID,DV " + " ".join(f"{label},1" for label in ids)).ids == ids
    assert read_text("ID,DV 12.0,1 12,2 1.3000E+01,3").ids == ("12", "13")


def test_recurring_id_with_restarted_dosing_requires_option(read_text):
    text = "ID,TIME,AMT,DV 1,0,9,. 1,1,.,5 2,0,9,. 2,1,.,6 1,0,9,. 1,1,.,7"
    with pytest.raises(DataError, match=r"line 6 \(subject 1\).*--repeated-ids new"):
        read_text(text)
    assert read_text(text, conventions="nonmem").ids == ("1", "2", "1#2")
    assert read_text(text, conventions="monolix").ids == ("1", "2")
    assert read_text(text, repeated_ids="same", unsorted_times="reset").evid.tolist() == [1, 0, 4, 0, 1, 0]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6), st.booleans()), min_size=1, max_size=25))
def test_rows_sorted_by_time_are_grouped_by_subject(read_text, events):
    events = sorted(events, key=lambda event: event[1])
    rows = [f"{subject},{time},{'5,.' if dose else '.,5'}" for subject, time, dose in events]
    data = read_text("ID,TIME,AMT,DV " + " ".join(rows))
    assert data.ids == tuple(dict.fromkeys(str(event[0]) for event in events))
    for index, label in enumerate(data.ids):
        lines = [line for line, event in enumerate(events, 2) if str(event[0]) == label]
        assert data.line[data.starts[index] : data.starts[index + 1]].tolist() == lines


def test_blocks_of_endpoints_are_merged(read_text):
    data = read_text("ID,TIME,AMT,DV,DVID 1,0,9,.,. 1,1,.,5,a 1,3,.,4,a 2,0,9,.,. 1,1,.,50,b 1,2,.,40,b")
    assert data.line.tolist() == [2, 3, 6, 7, 4, 5]


def test_decreasing_time_requires_option(read_text):
    text = "ID,TIME,AMT,DV,OCC 1,0,9,.,1 1,8,.,5,1 1,0,.,0.1,2 1,0,9,.,2 1,4,.,6,2"
    with pytest.raises(DataError, match=r"line 4.*TIME holds '0'.*--unsorted-times sort"):
        read_text(text)
    assert read_text(text, unsorted_times="sort").line.tolist() == [2, 4, 5, 6, 3]
    reset = read_text(text, unsorted_times="reset")
    assert (reset.evid.tolist(), reset.observed.sum()) == ([1, 0, 3, 0, 1, 0], 3)
    assert read_text(text, conventions="monolix").evid.tolist() == [1, 0, 3, 1, 0, 0]


def test_subject_without_dose_warns(read_text):
    data = read_text("ID,TIME,AMT,DV 1,0,9,. 1,1,.,5 B,1,.,5")
    assert "Subjects with samples but no dose: B (line 4)" in str(data.audit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TIME,DV 1,2", "no column ID. The columns are TIME, DV"),
        ("ID,AMT,DV 1,9,.", "no column TIME"),
        ("ID,TIME,DV 1,1,2 .,2,3", "line 3: column ID is empty"),
        ("ID,TIME,DV 1,1,2 1,.,3", "line 3 .*TIME is empty"),
        ("ID,TIME,DV 1,1,2 1,soon,3", "line 3 .*TIME holds 'soon'"),
        ("ID,TIME,CONC 1,1,2 1,2,BLQ 1,3,<0.1", "line 3 .*CONC holds 'BLQ'.*line 4"),
        ("ID,DV A,BLQ B,2", "line 2 .*DV holds 'BLQ'"),
        ("ID,TIME,DV 1,1,inf", "DV holds 'inf'"),
        ("ID,TIME,DV,dv 1,1,2,3", "more than one column could be DV"),
        ("ID,TIME,DV,DV 1,1,2,3", "more than one column could be DV"),
        ("ID,TIME,Y,CONC 1,1,2,3", "more than one column could be DV: Y, CONC"),
        ("ID,TIME,AMT,EVID 1,0,9,101", "EVID holds '101'.*not supported"),
        ("ID,TIME,DV,MDV 1,0,9,2", "MDV holds '2'"),
        ("ID,TIME,AMT 1,0,-9", "cannot be negative"),
        ("ID,TIME,AMT,EVID 1,0,.,1", "AMT is empty"),
        ("ID,TIME,EVID 1,0,1", "no column AMT"),
        ("ID,TIME,AMT,EVID,DV 1,0,9,0,. 1,1,0,0,3", "line 2.*set EVID to 1"),
        ("ID,TIME,AMT,RATE 1,0,9,-3", "RATE holds '-3'"),
        ("ID,TIME,AMT,RATE,DUR 1,0,9,3,1", "another duration"),
        ("ID,TIME,AMT,DUR 1,0,9,-1", "DUR holds '-1'"),
        ("ID,TIME,AMT,ADDL 1,0,9,3", "no column II"),
        ("ID,TIME,AMT,ADDL,II 1,0,9,1.5,12", "must be an integer"),
        ("ID,TIME,AMT,ADDL,II 1,0,9,-2,12", "negative ADDL"),
        ("ID,TIME,AMT,ADDL,II 1,0,9,1e9,12", "ADDL holds '1000000000'.*limit of 1,000,000"),
        ("ID,TIME,AMT,ADDL,II 1,0,9,6e5,1 1,1,9,6e5,1", "limit of 1,000,000"),
        ("ID,TIME,AMT,SS,II 1,0,9,1,0", "SS needs a positive"),
        ("ID,TIME,AMT,SS,II 1,0,9,4,12", "SS holds '4'"),
        ("ID,TIME,AMT,CMT 1,0,9,-2", "negative CMT"),
        ("ID,TIME,DV,PCMT 1,0,9,1", "PCMT is not supported"),
        ("ID,TIME,DV,CENS 1,0,9,2", "CENS holds '2'"),
        ("ID,TIME,DV,CENS 1,0,.,1", "limit of quantification"),
        ("ID,TIME,DV,CENS,LIMIT 1,0,1,1,2", "LIMIT must be below"),
        ("ID,TIME,DV,DVID 1,0,1,1 1,0,1,2 1,1,1,.", "line 4.*DVID is empty"),
        ("ID,TIME,AMT,DV 1,0,9,. 1,24,9,. 1,2,.,5", "line 4.*backwards"),
        ("ID,TIME,AMT,DV,DVID 1,0,9,.,. 1,1,.,5,a 1,0,.,9,b 1,0,9,.,. 1,1,.,5,b", "line 5.*backwards"),
        ("ID,TIME,EVID,AMT,DV,DVID 1,9,4,9,.,. 1,10,0,.,5,a 1,1,0,.,5,b", "line 4.*earlier than the reset"),
    ],
)
def test_invalid_rows_raise_error_with_location(read_text, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)
