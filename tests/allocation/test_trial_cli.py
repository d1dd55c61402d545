import json
import re
import shlex

import pytest

from monro.allocation import Design, Scenario, evaluate, paths
from monro.allocation.characteristics import format_characteristics_rows
from monro.report.page import render_page
from monro.report.trials import plot_rate, trial_report


def test_json_output_of_exact_and_simulated_evaluation(run_cli):
    arguments = shlex.split("trial --rule erade --target urn --rates 0.7 0.5 --patients 40 --burn-in 3 --json")
    exact, simulated = (
        json.loads(run_cli(*arguments, *method_options).stdout) for method_options in (["--exact"], ["--runs", 20000])
    )
    assert len(exact["share"]) == len(exact["share_sd"]) == 2 and set(exact["reject"]) == {"wald", "score"}
    assert exact["fair_coin"]["failures"] == pytest.approx(16) and exact["theory"]["target"] == pytest.approx(
        [0.625, 0.375]
    )
    assert exact["type_one_error"]["worst"]["wald"] > 0.05 and exact["design"]["burn_in"] == 3
    assert abs(simulated["failures"] - exact["failures"]) < 4 * simulated["mc_error"]["failures"] < 0.1


def test_text_output_of_sample_size_for_three_normal_arms(run_cli):
    result = run_cli(
        *shlex.split("trial --rule dbcd --means -1 0 -0.5 --sds 1 --arms a b c --power 0.8 --test wald --runs 500")
    )
    assert 40 < int(result.stdout.split()[0]) < 70
    assert all(
        expected_message in result.stdout
        for expected_message in ("means -1, 0, -0.5", "Fair coin", "Bias of c - a", "Lower bound")
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--rule dbcd --rates 70 50 --patients 40 --exact", "is 70"),
        ("--rule dbcd --rates 0.7 0.5 --patients 40 --burn-in 21 --exact", "burn-in of 21"),
        ("--rule dbcd --rates 0.7 0.5 --patients 4000 --exact", "GB of memory"),
        ("--rule dbcd --rates 0.7 --patients 40", "number of rates"),
        ("--rule dbcd --rates 0.7 0.5 --patients 40 --exact --runs 5", "not both"),
        ("--rule dbcd --rates 0.7 0.5 --patients 40 --runs 0", "runs is 0"),
        ("--rule rpw --target neyman --rates 0.7 0.5 --patients 40", "takes no target"),
        ("--rule dbcd --rates 0.7 0.5 --patients 40 --report nowhere/page.html", "no directory"),
    ],
)
def test_invalid_options_exit_with_status_2(run_cli, options, expected_message):
    result = run_cli("trial", *options.split(" "))
    assert (result.exit_code, result.stdout) == (2, "") and expected_message in result.stderr


def test_live_commands_run_trial_from_start_to_analysis(run_cli, tmp_path):
    record_path = tmp_path / "t.sqlite"
    assert (
        run_cli(
            "live", "start", record_path, *shlex.split("--rule blocks --patients 4 --arms x y --outcome normal")
        ).exit_code
        == 0
    )
    for patient in ("007", "b", "c", "d'; --"):
        arm = json.loads(run_cli("live", "enrol", record_path, patient, "--json").stdout)["arm"]
        assert run_cli("live", "record", record_path, patient, -2.5 if arm == "x" else 1).exit_code == 0
    assert (
        "already enrolled" in run_cli("live", "enrol", record_path, "007").stdout
        and "d'; --" in run_cli("live", "show", record_path).stdout
    )
    assert (
        run_cli("live", "record", record_path, "7", 1).exit_code == 2
        and "4 assignments" in run_cli("live", "verify", record_path).stdout
    )
    analysis = json.loads(run_cli("live", "analyse", record_path, "--json").stdout)
    assert analysis["effects"] == [3.5] and analysis["p_value"] == pytest.approx(2 / 6, abs=0.006)


def test_report_is_self_contained_escaped_and_reproducible(tmp_path):
    design, scenario = Design("step-size", 24, ["<b>x</b>", "$\\frac$"]), Scenario([0.7, 0.4], delay=2)
    trial_report(tmp_path / "page.html", design, {"<script>": scenario}, 500, seed=7)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "<script" not in page and "&lt;script&gt;: rates 0.7, 0.4" in page
    url_prefixes = re.findall(r'(?:src|href)="(.{5})', page)
    assert set(url_prefixes) == {"data:"} and page.count("<img") == 3
    result = evaluate(design, scenario, 500, seed=7)
    failures = next(row for row in format_characteristics_rows(result) if row[0] == "Failures")
    assert f"<td>{failures[1]}</td>" in page and "runs=500, seed=7" in page


def test_base_page_forbids_network_requests():
    page = render_page("base.html", "a < b")
    assert "default-src 'none'" in page and "<h1>a &lt; b</h1>" in page


def test_rate_plot_labels_curves_by_arm():
    figure = plot_rate(paths(Design("rpw", 50), [0.7, 0.5], 100), arm=1)
    labels = [text.get_text().splitlines()[0] for text in figure.legends[0].get_texts()]
    assert {"Share of arm B", "Chance of arm B"} <= set(labels)
