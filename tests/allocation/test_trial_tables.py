import json
import math

import pytest

from monro.allocation import Design, analyse_table

ROWS = [("old", 0), ("new", 1), ("new", 1), ("old", 0), ("new", 1), ("old", 0), ("old", 0), ("new", 1)]
ORDERED_CSV = "arm,outcome\n" + "".join(f"{arm},{outcome}\n" for arm, outcome in ROWS)
SHUFFLED_CSV = "My trial\n\nOrder;Group;OUTCOME\n" + "".join(
    f"{number};{arm.upper()};{('failure', 'Success')[outcome]}\n;;\n"
    for number, (arm, outcome) in sorted(enumerate(ROWS), key=lambda row: row[1])
)


@pytest.fixture
def run_table_analysis(run_cli, tmp_path):
    def run_table_analysis(text, *options, rule="blocks", patients=8):
        (table_path := tmp_path / "trial.csv").write_text(text)
        design_options = "--rule", rule, "--patients", patients, "--arms", "old", "new"
        return run_cli("analyse-trial", table_path, *design_options, "--json", *options)

    return run_table_analysis


@pytest.mark.parametrize(("text", "options"), [(ORDERED_CSV, []), (SHUFFLED_CSV, ["--column", "arm=Group"])])
def test_table_p_value_matches_enumeration_of_blocks(run_table_analysis, text, options):
    result = json.loads(run_table_analysis(text, *options).stdout)
    assert result["effects"] == [1] and result["p_value"] == pytest.approx(2 / 36, abs=0.003)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (ORDERED_CSV.replace("new,1", "new,2", 1), "line 3, column 'outcome': The outcome of patient 2 is 2"),
        (ORDERED_CSV.replace("new,1", "newer,1", 1), "line 3, column 'arm': Patient 2 is on arm 'newer'"),
        (
            ORDERED_CSV.replace("new,1", "old,1", 1),
            "line 5, column 'arm': Patient 4 is on arm old, which cannot happen",
        ),
        ("arm,outcome,delay\nold,1,0\nnew,0,-1\n", "line 3, column 'delay'"),
        ("arm,outcome,order\nold,1,1\nnew,0,1\n", "line 3, column 'order'"),
        ("arm,result\nold,1\nnew,0\n", "no column OUTCOME"),
        ("arm,outcome\n", "nothing to compare"),
    ],
)
def test_invalid_table_error_gives_line_and_column(run_table_analysis, text, expected_message):
    result = run_table_analysis(text)
    assert result.exit_code == 2 and expected_message in result.stderr


def test_table_sorted_by_arm_is_rejected(run_table_analysis):
    result = run_table_analysis(
        "arm,outcome\n" + "old,0\nold,1\n" * 15 + "new,1\nnew,0\n" * 15, rule="rpw", patients=60
    )
    assert result.exit_code == 2 and "sorted by arm" in result.stderr


def test_in_memory_columns_allow_missing_outcome():
    columns = {"Arm": [0, 1, 1, 0, 1], "Outcome": [1.5, 4.0, math.nan, 2.5, 6.0]}
    analysis = analyse_table(Design("fair", 5, outcome="normal"), columns, reruns=99)
    assert (analysis.assigned, analysis.seen, analysis.effects) == ((2, 3), (2, 2), (3.0,))
