"""The kernels' first and second derivatives, against complex steps and mpmath on independent solutions."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset, make_dose, make_samples
from kernels.random_regimens import RandomCase

import monro as mo
from monro.kernels import EventTable, Tangents, compile_subject_kernel
from monro.kernels.event_loop.runner import supports_adjoints

PAIRS = ((0, 0), (0, 1), (1, 1))
# The compiler writes out the derivatives of the first two, and loops over those of the third.
FIRST_ORDER, MIXED, SECOND_ORDER = Tangents(2), Tangents(2, PAIRS[1:2]), Tangents(2, PAIRS)
REVERSE = Tangents(1, has_adjoints=True)  # It gives the components of MIXED.


def record_prediction(observation_model, censored):
    return [observation_model.prediction]


def differentiate_kernel(model, data, point, directions, tangents, tolerance=1e-10, rows="observed"):
    """Return the predictions and then the log-likelihood (rows + 1, components) of the only subject."""
    kernel = compile_subject_kernel(
        EventTable(model, data, rows), record_prediction, rows == "observed", lane_count=1, tangents=tangents
    )
    if tangents.has_adjoints:
        return differentiate_in_reverse(kernel, point, directions, tolerance)
    inputs = np.column_stack([point, *directions, np.zeros((len(point), len(tangents.pairs)))])
    output = kernel.run_subjects(inputs[:, :, None], tolerance=tolerance)
    assert not output.failed.any()
    return np.vstack([output.recorded[:, 0, :, 0], output.log_likelihood[0, :, 0]])


def differentiate_in_reverse(kernel, point, directions, tolerance):
    table, memory, components = kernel.event_table, kernel.allocate_adjoint_memory(), []
    while len(components) <= len(table.rows):
        inputs, results = np.column_stack([point, directions[0]]), np.zeros((len(table.rows) + 2, 2))
        kernel.kernel(
            event_table=table.pointer_table,
            subject=0,
            lane_count=1,
            inputs=inputs,
            settings=np.array([tolerance, *[0.0] * len(table.model.observations)]),
            out=results[-2:],
            record=results,
            recording=1,
            workspace=memory.array,
        )
        forward_components = results[len(components)].copy()
        inputs[:] = results[:] = 0
        results[len(components), 0] = 1
        kernel.reverse_kernel(memory=memory.array)
        if not memory.grow_stack():
            components.append([*forward_components, *(directions[1] @ inputs)])
    return np.array(components)


def differentiate_by_complex_step(function, point, directions, step=1e-3):
    """A second derivative is the five-point central difference of a complex step."""
    offsets = [(i, 0 * point) for i in range(2)]
    offsets += [(i, k * step * directions[j]) for i, j in PAIRS for k in (-2, -1, 1, 2)]
    values = function(np.column_stack([point + offset + 1e-20j * directions[i] for i, offset in offsets]))
    first = values.imag * 1e20
    second = first[:, 2:].reshape(len(values), len(PAIRS), 4) @ [1, -8, 8, -1] / (12 * step)
    return np.column_stack([values[:, 0].real, first[:, :2], second])


def differentiate_by_mpmath(function, point, directions):
    """Return the components of `function(*parameters)`."""

    def evaluate_in_plane(s, t):
        return function(*(mp.mpf(x) + s * u + t * v for x, u, v in zip(point, *directions, strict=True)))

    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]
    return np.array([float(mp.diff(evaluate_in_plane, (0, 0), order)) for order in orders])


def select_components(components, tangents):
    pairs = MIXED.pairs if tangents.has_adjoints else tangents.pairs
    return components[..., [0, 1, 2, *(3 + PAIRS.index(pair) for pair in pairs)]]


def assert_derivatives_match(actual, expected):
    """The absolute part covers a derivative that passes through zero."""
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(8))
def test_derivatives_match_complex_step_on_random_models_and_regimens(seed):
    case, rng = RandomCase.draw_case(seed), np.random.default_rng(seed)
    model, data = case.build_model(), case.build_data()
    point = rng.normal(0, 0.15, EventTable(model, data).input_count)
    point[: len(model.parameters)] += [p.convert_to_normal(p.start) for p in model.parameters]
    directions = rng.normal(0, 0.5, (2, len(point)))
    expected = differentiate_by_complex_step(case.solve_reference, point, directions)
    is_reverse = seed % 3 == 2 and supports_adjoints(EventTable(model, data))
    tangents = SECOND_ORDER if seed % 3 == 0 else REVERSE if is_reverse else MIXED
    actual = differentiate_kernel(model, data, point, directions, tangents)
    assert_derivatives_match(actual, select_components(expected, tangents))


def check_predictions(model, parts, solve_exactly, tolerance=1e-10, variants=(MIXED,), **options):
    """Compare with `solve_exactly(time, *parameters)` at the starting values, which have the identity scale."""
    data, point = build_dataset(*parts, **options), np.array([p.start for p in model.parameters], float)
    directions = np.random.default_rng(0).normal(0, 0.5, (2, len(point))) * np.where(point == 0, 1, point)
    times = data.time[data.evid == 0]
    expected = np.array(
        [differentiate_by_mpmath(lambda *p, t=t: solve_exactly(t, *p), point, directions) for t in times]
    )
    for tangents in variants:
        actual = differentiate_kernel(model, data, point, directions, tangents, tolerance, "samples")[:-1]
        assert_derivatives_match(actual, select_components(expected, tangents))


@pytest.mark.parametrize("difference", [0, 1e-7, 1e-3, 2e-2])
def test_derivatives_are_accurate_near_a_repeated_eigenvalue(difference):
    @mo.model
    def model(ka=mo.Real(0.5 + difference), k=mo.Real(0.5)):
        return mo.pk(ka=ka, cl=k, v=1)

    def solve_exactly(t, ka, k):
        return 100 * ka * t * mp.exp(-k * t) * mp.hyp1f1(1, 2, (k - ka) * t)

    check_predictions(
        model, [make_dose(0), make_samples(0, 0.1, 1, 2, 3, 12)], solve_exactly, variants=(FIRST_ORDER, SECOND_ORDER)
    )


@pytest.mark.parametrize("closed_form", [True, False])
def test_derivatives_are_accurate_through_a_chain_with_one_rate(closed_form):
    @mo.model
    def model(ktr=mo.Real(3), k=mo.Real(0.2), lag=mo.Real(0.4)):
        chain, body = [mo.state(lag=lag), *(mo.state() for _ in range(5))], mo.state()
        mo.ode({state: ktr * (source - state) for source, state in itertools.pairwise([0, *chain])})
        mo.ode({body: ktr * chain[-1] - k * body}, closed_form=closed_form)
        return body

    def solve_exactly(t, ktr, k, lag):
        return 100 * (ktr * (t - lag)) ** 6 / 720 * mp.exp(-k * (t - lag)) * mp.hyp1f1(6, 7, (k - ktr) * (t - lag))

    check_predictions(model, [make_dose(0), make_samples(0.5, 2, 9, 60)], solve_exactly)


@pytest.mark.parametrize("closed_form", [True, False])
def test_simultaneous_events_keep_their_own_derivatives(closed_form):
    """Both doses start at a sample, and the infusion ends at another. A dose precedes a sample at its time."""

    @mo.model
    def model(k=mo.Real(0.25), lag=mo.Real(1), other_lag=mo.Real(1), duration=mo.Real(2)):
        first, second = mo.state(cmt=1, lag=lag), mo.state(cmt=2, lag=other_lag, duration=duration)
        mo.ode({first: -k * first, second: -2 * k * second}, closed_form=closed_form)
        return first + second

    def solve_exactly(t, k, lag, other_lag, duration):
        remaining = (mp.exp(-2 * k * (t - other_lag - duration)) if t >= 3 else 1) - mp.exp(-2 * k * (t - other_lag))
        return 100 * (mp.exp(-k * (t - lag)) + remaining / (2 * k * duration))

    check_predictions(
        model, [make_dose(0, CMT=1), make_dose(0, CMT=2, RATE=-2), make_samples(1, 2, 3, 5)], solve_exactly
    )


@pytest.mark.parametrize("switch_time", [2.3, 4])
def test_derivatives_include_a_switch_at_a_time_that_is_a_parameter(switch_time):
    @mo.model
    def model(TIME, k=mo.Real(0.2), later_k=mo.Real(0.5), switch=mo.Real(switch_time)):
        body = mo.state()
        mo.ode({body: -mo.where(switch <= TIME, later_k, k) * body})
        return body

    def solve_exactly(t, k, later_k, switch):
        return 100 * mp.exp(-k * t if t < switch_time else -k * switch - later_k * (t - switch))

    check_predictions(
        model, [make_dose(0), make_samples(1, 4, 6)], solve_exactly, variants=(FIRST_ORDER, SECOND_ORDER, REVERSE)
    )


def test_a_switch_at_a_fixed_time_does_not_move_with_a_lag():
    @mo.model
    def model(TIME, k=mo.Real(0.2), lag=mo.Real(0.7)):
        body = mo.state(lag=lag)
        mo.ode({body: -k * (1 + mo.floor(TIME / 3)) * body})
        return body

    def solve_exactly(t, k, lag):
        return 100 * mp.exp(-k * (t - lag + max(t - 3, 0) + max(t - 6, 0)))

    check_predictions(model, [make_dose(0), make_samples(1, 4, 6, 8)], solve_exactly)


@pytest.mark.parametrize("closed_form", [True, False])
@pytest.mark.parametrize("is_continuous", [True, False])
def test_derivatives_include_a_switch_at_a_threshold_of_a_state(is_continuous, closed_form):
    @mo.model
    def model(k=mo.Real(0.3), threshold=mo.Real(30)):
        body = mo.state()
        mo.ode({body: -k * body}, closed_form=closed_form)
        return mo.integral(mo.maximum(body - threshold, 0) if is_continuous else body > threshold)

    def solve_exactly(t, k, threshold):
        time_above = min(mp.mpf(t), mp.log(100 / threshold) / k)
        return 100 * -mp.expm1(-k * time_above) / k - threshold * time_above if is_continuous else time_above

    check_predictions(model, [make_dose(0), make_samples(1, 6, 9)], solve_exactly, variants=(FIRST_ORDER, SECOND_ORDER))


def test_derivatives_follow_a_compartment_that_empties_at_a_constant_rate():
    @mo.model
    def model(rate=mo.Real(30), k=mo.Real(0.2)):
        depot, body = mo.state(cmt=1), mo.state(cmt=2)
        flux = mo.where(depot > 0, rate, 0)
        mo.ode({depot: -flux, body: flux - k * body})
        return body

    def solve_exactly(t, rate, k):
        duration = min(mp.mpf(t), 100 / rate)
        return rate / k * -mp.expm1(-k * duration) * mp.exp(-k * (t - duration))

    check_predictions(model, [make_dose(0, CMT=1), make_samples(1, 4, 9)], solve_exactly)


def test_derivatives_follow_saturated_elimination_to_an_empty_compartment():
    @mo.model
    def model(vmax=mo.Real(30), km=mo.Real(0.01)):
        body = mo.state()
        mo.ode({body: -vmax * body / (km + body)})
        return body

    def solve_exactly(t, vmax, km):
        return km * mp.lambertw(100 / km * mp.exp((100 - vmax * t) / km)).real

    check_predictions(model, [make_dose(0), make_samples(1, 3.3, 3.335, 4, 9)], solve_exactly, tolerance=1e-11)


def test_step_sizes_resolve_the_derivatives_of_a_state_at_equilibrium():
    @mo.model
    def model(initial=mo.Real(2), capacity=mo.Real(2), rate=mo.Real(0.5)):
        size = mo.state(initial=initial)
        mo.ode({size: rate * size * (1 - size / capacity)})
        return size

    def solve_exactly(t, initial, capacity, rate):
        return capacity / (1 + (capacity / initial - 1) * mp.exp(-rate * t))

    check_predictions(model, [make_samples(0, 5, 12)], solve_exactly, variants=(FIRST_ORDER, SECOND_ORDER))


@pytest.mark.parametrize(("k", "fraction"), [(0.002, 1), (0.02, 0)])
def test_derivatives_of_an_iterated_steady_state_converge(k, fraction):
    """With a slow elimination the value converges first. With no dose, it starts at its limit."""

    @mo.model
    def model(k=mo.Real(k), fraction=mo.Real(fraction)):
        body = mo.state(bioavailability=fraction)
        mo.ode({body: -k * body}, closed_form=False)
        return body

    def solve_exactly(t, k, fraction):
        return 100 * fraction * mp.exp(-k * t) / -mp.expm1(-12 * k)

    check_predictions(
        model, [make_dose(0, SS=1, II=12), make_samples(1, 9)], solve_exactly, variants=(FIRST_ORDER, SECOND_ORDER)
    )


@pytest.mark.parametrize("tangents", [Tangents(), MIXED])
def test_steady_state_converges_despite_the_solver_error_at_a_discontinuity(tangents):
    @mo.model
    def model(threshold=mo.Real(30)):
        body, x = mo.state(cmt=1), mo.state(cmt=2, initial=10)
        mo.ode({body: -0.2 * body, x: 3 - mo.where(body > threshold, 0.7, 0.3) * x})
        return x

    table = EventTable(model, build_dataset(make_dose(0, SS=1, II=12, CMT=1), make_samples(0)), "samples")
    kernel = compile_subject_kernel(table, record_prediction, False, lane_count=4, tangents=tangents)
    inputs = np.ones((1, tangents.component_count, 128))
    inputs[0, 0] = thresholds = np.linspace(20, 80, 128)
    time_above = np.log(100 / -np.expm1(-2.4) / thresholds) / 0.2
    first, second = np.exp(-0.7 * time_above), np.exp(-0.3 * (12 - time_above))
    expected = (3 / 0.7 * (1 - first) * second + 10 * (1 - second)) / (1 - first * second)
    np.testing.assert_allclose(kernel.run_subjects(inputs).recorded.reshape(-1, 128)[0], expected, rtol=1e-4)


def test_powers_of_an_empty_compartment_have_finite_derivatives():
    @mo.model
    def model(k=mo.Real(0.3), hill=mo.Real(0.6), lag=mo.Real(1)):
        x = mo.pk(cl=k, v=1, lag=lag)
        return x**hill + mo.sqrt(x) + mo.exp(hill * mo.log(x)) + 1 / (1 + (k / x) ** hill) + mo.where(x > 0, 1 / x, 0)

    def solve_exactly(t, k, hill, lag):
        x = 100 * mp.exp(-k * (t - lag))
        return 0 if t < 1 else 2 * x**hill + mp.sqrt(x) + 1 / (1 + (k / x) ** hill) + 1 / x

    check_predictions(model, [make_dose(0), make_samples(0, 0.5, 4)], solve_exactly)


def compute_student_cdf(z, df):
    return 0.5 + z * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -z * z / df) / (mp.sqrt(df) * mp.beta(0.5, df / 2))


def compute_expit(x):
    return 1 / (1 + mp.exp(-x))


# The observation model of (a, b, c, TIME); rows; the likelihood of those rows at (a, b, c).
OBSERVATION_CASES = {
    "normal": (
        lambda a, b, c, _: mo.observe.Normal(a, b * c),
        [{"DV": 1}, {"DV": 1, "CENS": 1}, {"DV": 3, "CENS": -1, "LIMIT": 4}],
        lambda a, b, c: mp.npdf(1, a, b * c) * mp.ncdf(1, a, b * c) * (mp.ncdf(4, a, b * c) - mp.ncdf(3, a, b * c)),
    ),
    "far tail": (
        lambda a, b, c, _: mo.observe.Normal(a, 1e-4 * b * c),
        [{"DV": 1, "CENS": 1}],
        lambda a, b, c: mp.ncdf(1, a, 1e-4 * b * c),
    ),
    "truncated log-normal": (
        lambda a, b, c, _: mo.observe.LogNormal(a, b * c, truncated_below=0.5),
        [{"DV": 1}, {"DV": 1, "CENS": 1}],
        lambda a, b, c: (
            mp.npdf(0, mp.log(a), b * c)
            * (mp.ncdf(0, mp.log(a), b * c) - mp.ncdf(mp.log(0.5), mp.log(a), b * c))
            / mp.ncdf(mp.log(2 * a), 0, b * c) ** 2
        ),
    ),
    "student": (
        lambda a, b, c, _: mo.observe.Student(a, b, c),
        [{"DV": 0}, {"DV": 0, "CENS": 1}, {"DV": 1.8, "CENS": -1}],
        lambda a, b, c: (
            (1 + (a / b) ** 2 / c) ** (-(c + 1) / 2)
            / (mp.beta(0.5, c / 2) * mp.sqrt(c) * b)
            * compute_student_cdf(-a / b, c)
            * compute_student_cdf((a - 1.8) / b, c)
        ),
    ),
    "bernoulli": (
        lambda a, b, c, _: mo.observe.Bernoulli(b * a / c),
        [{"DV": 0}, {"DV": 1}],
        lambda a, b, c: b * a / c * (1 - b * a / c),
    ),
    "binomial": (
        lambda a, b, c, _: mo.observe.Binomial(logit=a - b * c, trials=5),
        [{"DV": 0}, {"DV": 2}, {"DV": 5}],
        lambda a, b, c: 10 * compute_expit(a - b * c) ** 7 * compute_expit(b * c - a) ** 8,
    ),
    "poisson": (
        lambda a, b, c, _: mo.observe.Poisson(a * b + c),
        [{"DV": 0}, {"DV": 4}],
        lambda a, b, c: mp.exp(-2 * (a * b + c)) * (a * b + c) ** 4 / 24,
    ),
    "negative binomial": (
        lambda a, b, c, _: mo.observe.NegativeBinomial(a * c, b),
        [{"DV": 0}, {"DV": 4}],
        lambda a, b, c: mp.binomial(3 + 1 / b, 4) * (a * c * b) ** 4 / (1 + a * c * b) ** (4 + 2 / b),
    ),
    "ordered": (
        lambda a, b, c, _: mo.observe.Ordered(a, [b, c]),
        [{"DV": 0}, {"DV": 1}, {"DV": 2}],
        lambda a, b, c: compute_expit(b - a) * (compute_expit(c - a) - compute_expit(b - a)) * compute_expit(a - c),
    ),
    "cumulative hazard": (
        lambda a, b, c, t: mo.observe.Event(cumulative=a * (t / c) ** b, repeated=True),
        [{"TIME": 0, "DV": 0}, {"TIME": 1, "DV": 1}, {"TIME": 2, "DV": 0}],
        lambda a, b, c: a * b / c**b * mp.exp(-a * (2 / c) ** b),
    ),
    "integrated hazard": (
        lambda a, b, c, t: mo.observe.Event(a * b / c * (t / c) ** (b - 1)),
        [{"TIME": 0, "DV": 0}, {"TIME": 1, "DV": 0}, {"TIME": 2, "DV": 1, "CENS": 1}],
        lambda a, b, c: mp.exp(-a / c**b) - mp.exp(-a * (2 / c) ** b),
    ),
}


@pytest.mark.parametrize(("observe", "rows", "compute_likelihood"), OBSERVATION_CASES.values(), ids=OBSERVATION_CASES)
def test_derivatives_of_observation_models_match_mpmath(observe, rows, compute_likelihood):
    @mo.model
    def model(TIME, a=mo.Real(1.8), b=mo.Real(0.6), c=mo.Real(2.5)):
        return observe(a, b, c, TIME)

    data = build_dataset([{"TIME": 0, "CENS": 0} | row for row in rows])
    point, directions = np.array([1.8, 0.6, 2.5]), np.random.default_rng(0).normal(0, 0.5, (2, 3))
    expected = differentiate_by_mpmath(lambda *p: mp.log(compute_likelihood(*p)), point, directions)
    actual = differentiate_kernel(model, data, point, directions, MIXED)[-1]
    np.testing.assert_allclose(actual, select_components(expected, MIXED), rtol=1e-6)


def test_lanes_and_passes_are_independent():
    @mo.model
    def model(k=0.3, lag=1, sd=2):
        return mo.observe.Normal(mo.pk(cl=k, v=10, lag=lag), sd=sd)

    data, rng = build_dataset(make_dose(0, ADDL=2, II=1), make_samples(1, 2, 5, DV=8)), np.random.default_rng(0)
    tangents = Tangents(3, itertools.combinations(range(3), 2))
    inputs = rng.normal(0, 0.5, (len(model.parameters), tangents.component_count, 40))
    single, wide = (
        compile_subject_kernel(EventTable(model, data), record_prediction, lane_count=count, tangents=tangents)
        for count in (1, 32)
    )
    for actual, expected in zip(wide.run_subjects(inputs), single.run_subjects(inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


def test_pairs_must_index_the_directions():
    with pytest.raises(ValueError, match="indices of the 2 directions"):
        Tangents(2, [(0, 2)])
