import io
import json
import math

import numpy as np
import pytest

from monro.approximation import Constant, Custom, Geometric, Kesten, Linear, Power, replicate, solve
from monro.report.gains import plot_gains, plot_paths, plot_study


@pytest.mark.parametrize(
    ("scale", "exponent", "offset", "drift"), [(0.8, 0.7, 3, 0.5), (3.3, 1, 0, 1), (0.1, 0, 0, 2), (1, 1.2, 1, 1)]
)
def test_json_moments_match_the_direct_recursion(run_cli, scale, exponent, offset, drift):
    variance, retained = 0, 1
    for step in range(1, 501):
        gain = scale * (step + offset) ** -exponent
        variance, retained = (1 - drift * gain) ** 2 * variance + 9 * gain**2, retained * abs(1 - drift * gain)
    options = f"--scale {scale} --exponent {exponent} --offset {offset} --drift {drift} --noise 3 --steps 500 --json"
    result = run_cli("gain", *options.split())
    summary = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (summary["variance"], summary["retained"]) == pytest.approx((variance, retained), rel=1e-10, abs=0)
    assert (summary["sum_diverges"], summary["squares_converge"]) == (exponent <= 1, exponent > 0.5)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--scale 20.5 --exponent 1", "1 to 10"),
        ("--schedule geometric:1,0.5", "0.288788"),
        ("--schedule kesten", "depends on the run"),
        ("--scale 3 --exponent 0 --steps 5000", "unstable"),
        ("--noise 0 --steps 1", "SD 0"),
    ],
)
def test_table_contains_the_expected_text(run_cli, options, expected_text):
    result = run_cli("gain", *options.split())
    assert result.exit_code == 0
    assert expected_text in result.stdout


@pytest.mark.parametrize("options", ["--scale -1", "--scale nan", "--drift -2", "--noise -3", "--steps -4"])
def test_invalid_option_error_names_the_value(run_cli, options):
    result = run_cli("gain", *options.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"is {options.split()[1]}" in result.stderr


def render_axes(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes


def test_plot_gains_draws_gains_and_retained_error():
    gain_axes, retained_axes = render_axes(
        plot_gains(Geometric(), Custom(lambda n: 3 / n, r"$\bad$"), Kesten(), steps=2000)
    )
    assert gain_axes.lines[0].get_ydata()[:3] == pytest.approx([1 / 2, 1 / 4, 1 / 8])
    assert retained_axes.lines[0].get_ydata()[-1] == pytest.approx(0.288788, abs=1e-6)


def test_plot_paths_draws_every_coordinate():
    solution = solve(lambda x: [1, 2] - x, [0, 0], steps=30, schedule=Constant(0.5))
    _, second_axes = render_axes(plot_paths(solution))
    assert second_axes.lines[0].get_ydata()[:3] == pytest.approx([1, 1.5, 1.75])


def test_plot_study_draws_exact_and_asymptotic_curves():
    (axes,) = render_axes(plot_study(replicate(Power(1, 1), Linear(), 100), replicate(Kesten(), Linear(), 100)))
    curves = [line.get_xydata() for line in axes.lines if len(line.get_xdata())]
    assert sum(np.allclose(curve[:, 1], curve[:, 0] ** -0.5) for curve in curves) == 2
    assert axes.get_xscale() == axes.get_yscale() == "log"


@pytest.mark.parametrize("steps", [10**7 + 1, 10**12])
def test_very_long_run_matches_closed_forms(run_cli, steps):
    def run_gain_command(scale, exponent):
        return json.loads(run_cli("gain", "--scale", scale, "--exponent", exponent, "--steps", steps, "--json").stdout)

    assert run_gain_command(1, 1)["variance"] * steps == pytest.approx(1, rel=1e-8)
    assert run_gain_command(0.5, 1)["retained"] * (math.pi * steps) ** 0.5 == pytest.approx(
        1 - 1 / (8 * steps), rel=1e-8
    )
    constant_gain = run_gain_command(1 / steps, 0)
    assert constant_gain["variance"] * steps == pytest.approx((1 - math.exp(-2)) / 2, rel=1e-6)
    assert run_gain_command(3_000_000.5, 1)["unstable"] == [[1, 1_500_000]]
