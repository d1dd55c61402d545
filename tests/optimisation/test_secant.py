"""The BFGS correction of the scoring information, and quasi-Newton steps between Newton steps."""

from dataclasses import dataclass, replace

import numpy as np
from known_objectives import KEY, ExactObjective, create_coordinates, create_variance_component

from monro.optimisation.driver import REFINEMENT_PHASE, Trace
from monro.optimisation.options import RefinementOptions, ScoringOptions, StepOptions
from monro.optimisation.restarts import RangeSearch
from monro.optimisation.secant import run_secant_scoring, update_information
from monro.optimisation.stages import run_newton_refinement
from monro.optimisation.trust_region import OptimiserState


def test_conjugate_steps_recover_the_information_of_a_quadratic():
    information = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 0.7]])
    steps = np.linalg.inv(np.linalg.cholesky(information))
    np.testing.assert_allclose(update_information(np.eye(3), steps, steps @ information), information, atol=1e-12)


def test_a_step_with_negative_curvature_leaves_the_information_definite():
    updated = update_information(np.eye(2), np.array([[1.0, 0.0]]), np.array([[-3.0, 2.0]]))
    assert np.linalg.eigvalsh(updated).min() > 0


def run_refinement(objective, theta):
    """Return the result, and the number of observed informations that it took."""
    options = RefinementOptions(has_expensive_information=True, step=StepOptions(rejection_margin=0.05))
    trace = Trace(200)
    result = run_newton_refinement(objective, OptimiserState(np.array(theta), None), options, trace, KEY)
    return result, sum(entry.phase == REFINEMENT_PHASE for entry in trace.entries)


def test_a_distant_maximum_takes_two_observed_informations():
    counts = np.array([30.0, 5.0, 80.0, 12.0, 50.0])

    def compute_poisson_terms(theta):
        rates = np.exp(theta)
        return counts @ theta - rates.sum(), counts - rates, np.diag(rates), np.diag(rates)

    result, information_count = run_refinement(
        ExactObjective(create_coordinates([6] * 5), compute_poisson_terms), [6.0] * 5
    )
    assert result.has_arrived and information_count == 2
    np.testing.assert_allclose(result.optimiser.theta, np.log(counts), atol=5e-3)


def test_a_raised_variance_that_returns_to_zero_takes_no_further_observed_information():
    component, orders = create_variance_component(0.995, 200), []

    class RecordingObjective(ExactObjective):
        def evaluate(self, theta, state, request, key):
            orders.append(request.order)
            return super().evaluate(theta, state, request, key)

    objective = RecordingObjective(component.coordinates, component.compute_terms)
    search = RangeSearch(objective, ScoringOptions(), RefinementOptions(has_expensive_information=True))
    result = search.run_search(OptimiserState(np.log([0.002]), None), Trace(200), KEY).refinement
    assert result.has_arrived and result.diagnostics.is_on_boundary.all()
    assert orders[-1] == "score" and orders.count("information") == 1


def test_refinement_ends_at_a_jump_without_claiming_arrival():
    def compute_terms(theta):
        return -theta @ theta / 2 - 5.0 * (theta[0] < 0.5), -theta, np.eye(4), np.eye(4)

    result, information_count = run_refinement(
        ExactObjective(create_coordinates([1] * 4), compute_terms), [0.501, 0, 0, 0]
    )
    assert not result.has_arrived and information_count == 1
    np.testing.assert_allclose(result.optimiser.theta, [0.501, 0, 0, 0])


def test_refinement_ends_next_to_a_pole():
    @dataclass(frozen=True)
    class SingularObjective(ExactObjective):
        def evaluate(self, theta, state, request, key):
            evaluation, state = super().evaluate(theta, state, request, key)
            return replace(evaluation, is_singular=True), state

    def compute_terms(theta):
        return -np.log(theta[0]) / 2, -0.5 / theta, [0.5 / theta**2], [0.5 / theta**2]

    assert run_refinement(SingularObjective(create_coordinates([1]), compute_terms), [1.0])[1] == 1


def test_a_long_last_step_from_a_plateau_does_not_end_in_a_worse_point():
    def compute_terms(theta):
        """The least-squares fit of exp(theta) to 0.01."""
        mean = np.exp(theta)
        return -((mean[0] - 0.01) ** 2) / 2, (0.01 - mean) * mean, [mean**2], [mean * (2 * mean - 0.01)]

    objective, start = ExactObjective(create_coordinates([-12]), compute_terms), np.array([-12.0])
    end = run_secant_scoring(objective, OptimiserState(start, None), RefinementOptions(), Trace(200), KEY)
    assert compute_terms(end.theta)[0] >= compute_terms(start)[0]
