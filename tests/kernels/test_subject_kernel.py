"""The subject kernel's likelihood, its validation errors, and the independence of its lanes."""

import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset, make_dose, make_samples, predict_rows, run_draws
from scipy.stats import norm

import monro as mo
from monro.compiler import CompileTarget, WorkerPool, compile_to_assembly, get_current_target
from monro.kernels import EventTable, compile_subject_kernel
from monro.kernels.event_loop import runner


def build_start_inputs(event_table, draw_count=1):
    inputs = np.zeros((len(event_table.dataset.ids), event_table.input_count, draw_count))
    inputs[:, : len(event_table.model.parameters)] = [
        [p.convert_to_normal(p.start)] for p in event_table.model.parameters
    ]
    return inputs


@mo.model
def proportional(cl=mo.LogNormal(1), v=10, b=mo.Positive(0.2)):
    conc = mo.pk(cl=cl, v=v)
    return mo.observe.Normal(conc, sd=b * conc)


@pytest.mark.parametrize("unit", [1e-150, 1, 1e150])
def test_log_likelihood_is_sum_over_observed_rows(unit):
    times = np.arange(1.0, 41)
    dv, censored = unit * 9 * np.exp(-0.09 * times), times > 35
    rows = [{"TIME": t, "DV": y, "CENS": int(c)} for t, y, c in zip(times, dv, censored, strict=True)]
    data = build_dataset(make_dose(0, 100 * unit), rows, make_samples(50))
    mean = unit * 10 * np.exp(-0.1 * times)
    for row_selection, floor in (("observed", 0), ("samples", 0.3 * unit)):
        event_table, distribution = EventTable(proportional, data, row_selection), norm(mean, 0.2 * mean + floor)
        output = compile_subject_kernel(event_table).run_subjects(build_start_inputs(event_table, 33), sd_floors=floor)
        np.testing.assert_allclose(
            output.log_likelihood, np.where(censored, distribution.logcdf(dv), distribution.logpdf(dv)).sum()
        )


def test_endpoints_are_matched_by_row_and_shorter_records_are_padded():
    @mo.model
    def model(a=1):
        return {"parent": mo.observe.Normal(9, sd=a), "metabolite": mo.observe.Poisson(0.4)}

    def select_outputs(observation_model, censored):
        return [
            observation_model.prediction,
            *([observation_model.sd] if isinstance(observation_model, mo.observe.Normal) else []),
        ]

    event_table = EventTable(
        model, build_dataset(make_samples(1, DV=2, DVID="Metabolite"), make_samples(1, DV=8, DVID="parent"))
    )
    output = compile_subject_kernel(event_table, select_outputs).run_subjects(build_start_inputs(event_table))
    assert event_table.endpoint.tolist() == [1, 0]
    np.testing.assert_allclose(output.recorded[..., 0], [[0.4, 0], [9, 1]])
    np.testing.assert_allclose(output.log_likelihood, norm.logpdf(1) + np.log(0.08) - 0.4)


def test_occasions_are_numbered_per_subject():
    @mo.model
    def model(level=mo.LogNormal(2, between={"OCC": 0.2})):
        return level

    visits = [(1, 7), (1, 3), (1, 7), (2, 5), (2, 7), (2, 3)]
    event_table = EventTable(
        model, build_dataset([{"ID": i, "TIME": t, "OCC": occ} for t, (i, occ) in enumerate(visits)]), "samples"
    )
    assert event_table.occasion_inputs == {("level", "OCC"): range(1, 4)}
    inputs = np.log([[2, 3, 5, 7], [1, 11, 13, 17]])[..., None]
    actual = (
        compile_subject_kernel(
            event_table, lambda observation_model, censored: [observation_model.prediction], with_likelihood=False
        )
        .run_subjects(inputs)
        .recorded
    )
    np.testing.assert_allclose(actual.ravel(), [6, 10, 6, 11, 13, 17])


def test_hazard_is_integrated_between_observed_rows_and_resets():
    @mo.model
    def model(h=mo.Positive(0.03)):
        return mo.observe.Event(h * (1 + mo.pk(cl=1, v=10) ** 2), repeated=True)

    data = build_dataset(
        make_dose(2),
        make_samples(5, DV=1),
        make_samples(6),
        make_samples(9, DV=0),
        make_dose(0, EVID=4),
        make_samples(3, DV=0),
    )
    event_table = EventTable(model, data)
    exposure = 0.03 * (9 + 3 + 500 * (2 - np.exp(-1.4) - np.exp(-0.6)))
    actual = compile_subject_kernel(event_table).run_subjects(build_start_inputs(event_table)).log_likelihood
    np.testing.assert_allclose(actual, np.log(0.03 * (1 + 100 * np.exp(-0.6))) - exposure, rtol=1e-6)


@mo.model
def complex_model(
    WT, ka=mo.LogNormal(1), cl=mo.LogNormal(2), lag=mo.Normal(1), length=mo.Normal(2), kout=mo.LogNormal(0.4)
):
    conc = mo.pk(ka=ka, cl=cl * WT / 70, v=10, q=1, vp=30, lag=lag, zero_order=length)
    effect = mo.state(initial=5)
    mo.ode({effect: kout * (5 / (1 + conc) - effect)})
    return effect


COMPLEX_ROWS = [
    [make_dose(0, SS=1, II=8, ADDL=2, ID=i, WT=50 + i), *make_samples(1, 9, ID=i), *make_samples(17, 30, ID=i, WT=80)]
    for i in range(1, 9)
]


def test_lane_result_is_independent_of_other_lanes_and_threads():
    rng, data = np.random.default_rng(5), build_dataset(*COMPLEX_ROWS)
    values = {p.name: p.start * np.exp(rng.normal(0, 2, 64)) for p in complex_model.parameters}
    values["ka"][:5] = np.nan, np.inf, 1e-300, 1e300, 1e12
    values["lag"][5:9] = -1, np.nan, np.inf, 1e200
    values["length"][9:12] = -1, 0, 1e200
    baseline = run_draws(complex_model, data, 1e-5, **values)
    assert baseline.failed[:, [0, 1, 5, 6, 7, 8, 9, 11]].all()
    assert not baseline.failed[:, [10, *range(12, 64)]].any()
    order = rng.permutation(64)[:40]
    for threads in (2, 5):
        with WorkerPool(threads) as workers:
            shuffled = run_draws(complex_model, data, 1e-5, workers, **{name: x[order] for name, x in values.items()})
        np.testing.assert_array_equal(shuffled.recorded, baseline.recorded[..., order])


def test_results_are_smooth_enough_for_finite_differences():
    data, cl = build_dataset(make_dose(0, ADDL=2, II=8, WT=70), make_samples(1, 9, 17, 30)), np.linspace(1, 4, 64)

    def estimate_derivative(step, tolerance):
        up, down = (run_draws(complex_model, data, tolerance, cl=cl * np.exp(x)).recorded for x in (step, -step))
        return (up - down) / (2 * step)

    assert np.quantile(np.abs(estimate_derivative(1e-5, 1e-6) - estimate_derivative(1e-4, 1e-12)), 0.99) < 1e-4


def test_kernel_is_reused_for_other_values_and_sizes():
    first = compile_subject_kernel(EventTable(proportional, build_dataset(make_dose(0), make_samples(1, DV=3))))
    other = EventTable(
        proportional.starting_at({"cl": 7}), build_dataset(make_dose(0, 5), make_dose(3), make_samples(4, 5, DV=1))
    )
    assert compile_subject_kernel(other).kernel is first.kernel


def test_kernel_compiles_for_other_processors(monkeypatch):
    data = build_dataset(*COMPLEX_ROWS)
    expected = run_draws(complex_model, data, ka=[0.3, 2, 40]).recorded
    kernel = compile_subject_kernel(
        EventTable(complex_model, data, "samples"),
        lambda observation_model, censored: [observation_model.prediction],
        with_likelihood=False,
    )
    for target in (
        CompileTarget("x86_64-pc-windows-msvc", "x86-64-v3"),
        CompileTarget("arm64-apple-darwin", "apple-m1"),
    ):
        assert "run_subject" in compile_to_assembly(kernel.module.render_units(), target)
    if not get_current_target().triple.startswith("x86_64"):
        pytest.skip("this processor cannot run x86 code")
    monkeypatch.setenv("MONRO_CPU", "x86-64-v3")
    np.testing.assert_allclose(run_draws(complex_model, data, ka=[0.3, 2, 40]).recorded, expected, rtol=1e-8)


@pytest.mark.parametrize("has_avx512", [True, False])
def test_one_and_two_pass_kernels_match_scalar_kernel(has_avx512, monkeypatch):
    @mo.model
    def varying(cl=mo.LogNormal(1, between={"OCC": 0.2}), v=10, b=mo.Positive(0.2)):
        conc = mo.pk(cl=cl, v=v)
        return mo.observe.Normal(conc, sd=b * conc)

    monkeypatch.setattr(CompileTarget, "has_avx512", has_avx512)
    monkeypatch.setenv("MONRO_NO_CACHE", "1")
    runner._compile_module.cache_clear()
    event_table = EventTable(
        varying, build_dataset(make_dose(0, OCC=1), make_samples(1, 2, DV=8, OCC=1), make_samples(3, 5, DV=6, OCC=2))
    )
    inputs = build_start_inputs(event_table, 40) + np.random.default_rng(1).normal(
        0, 0.2, (1, event_table.input_count, 40)
    )
    vector_kernel, scalar_kernel = (
        compile_subject_kernel(
            event_table, lambda observation_model, _: [observation_model.prediction, observation_model.sd], lane_count=n
        )
        for n in (32, 1)
    )
    assert vector_kernel.module.lane_count == (32 if has_avx512 else 16)
    for actual, expected in zip(vector_kernel.run_subjects(inputs), scalar_kernel.run_subjects(inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@mo.model
def labelled(k=1):
    return {1: mo.pk(cl=k, v=10, adm=1), 2: k}


@mo.model
def absorbed(length=mo.Positive(2)):
    return mo.pk(cl=1, v=10, duration=length)


@mo.model
def delayed(mtt=2):
    return mo.pk(cl=1, v=10, transit=3, mtt=mtt)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (
            proportional,
            [make_dose(0, CMT=2), make_samples(1)],
            "line 2.*CMT holds '2'.*no such compartment.*1 or central",
        ),
        (proportional, [make_dose(0, RATE=-2), make_samples(1)], "line 2.*RATE holds '-2'.*no duration"),
        (proportional, [make_dose(0, RATE=-1), make_samples(1)], "line 2.*RATE holds '-1'.*no rate"),
        (proportional, [make_dose(0, ADM=1), make_dose(1, ADM=2), make_samples(1)], "line 3.*ADM holds '2'.*adm="),
        (proportional, [make_samples(1, DVID=1), make_samples(1, DVID=2)], "line 3.*DVID holds '2'.*--keep"),
        (proportional, [make_samples(1, CMT=1), make_samples(1, CMT=2)], "line 3.*CMT holds '2'.*one endpoint"),
        (proportional, [make_samples(3, 1)], "line 3.*decreases from 3 to 1"),
        (proportional, [make_dose(0)], "no sample rows"),
        (labelled, [make_dose(0, ADM=2), make_samples(1, DVID=1)], "line 2.*ADM holds '2'.*adm=1"),
        (labelled, [make_samples(1, DVID=3)], "line 2.*DVID holds '3'.*endpoints are '1', '2'"),
        (labelled, [make_samples(1)], "line 2.*no column DVID"),
        (delayed, [make_dose(0, RATE=3), make_samples(1)], "line 2.*RATE holds '3'.*transit"),
        (complex_model, [make_dose(0, SS=2, II=5, WT=70), make_samples(1)], "line 2.*SS holds '2'.*baseline"),
        (complex_model, [make_dose(0), make_samples(1)], "no column WT"),
    ],
)
def test_data_incompatible_with_model_raise_data_error(model, rows, message):
    with pytest.raises(mo.DataError, match=message):
        predict_rows(model, *rows)


def test_model_duration_without_rate_column_raises_data_error():
    with pytest.raises(mo.DataError, match=r"no column RATE.*zero_order="):
        mo.predict(absorbed, {"ID": [1, 1], "TIME": [0, 1], "AMT": [100, 0]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: mo.state(), "no equation"),
        (lambda: mo.state(1) + mo.state(1), "Two states have cmt=1"),
        (lambda: mo.state(lag=mo.state()), "not a state"),
        (lambda: mo.ode({2 * mo.state(): 1}), "not a state"),
        (lambda: mo.pk(cl=1, v=1, q=1), "both q= and vp="),
        (lambda: mo.pk(cl=1, v=1, transit=3), "mtt="),
        (lambda: mo.pk(cl=1, v=1, lag=-1), "not negative"),
        (lambda: mo.pk(cl=1, v=1, lag={"depot": 1}), "1 or 'central'"),
        (lambda: [mo.state() for _ in range(61)], "more than 60 states"),
    ],
)
def test_invalid_dynamics_raise_model_error(body, message):
    with pytest.raises(mo.ModelError, match=message):
        mo.model(body)


def test_predict_command_prints_samples_in_file_order(run_cli, tmp_path):
    model, data = tmp_path / "model.py", tmp_path / "data.csv"
    model.write_text("import monro as mo\n@mo.model\ndef m(cl=1, v=10):\n    return mo.pk(cl=cl, v=v)\n")
    data.write_text("ID,TIME,AMT\n007,0,100\n=A1,0,50\n=A1,1,.\n007,2,.\n=A1,3,.\n")
    output = run_cli("predict", model, data)
    header, *rows = (line.split(",") for line in output.stdout.splitlines())
    assert (output.exit_code, header) == (0, ["ID", "TIME", "PRED"])
    assert [row[0] for row in rows] == ["'=A1", "007", "'=A1"]
    np.testing.assert_allclose([float(row[2]) for row in rows], [5, 10, 5] * np.exp([-0.1, -0.2, -0.3]))
    data.write_text("ID,TIME,AMT,CMT\n1,0,100,4\n1,1,.,1\n")
    output = run_cli("predict", model, data)
    assert (output.exit_code, output.stdout) == (2, "")
    assert "line 2" in output.stderr
