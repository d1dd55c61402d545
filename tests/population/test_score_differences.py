"""The observed information from differences of scores, on units whose log-likelihoods are Poisson regressions."""

import numpy as np
import pytest

from monro.optimisation.coordinates import CoordinateKind, Coordinates
from monro.optimisation.objective import Derivatives
from monro.population.objectives.approximate.score_differences import ScoreDifferences

UNIT_COUNT, SIZE = 40, 7
DESIGNS = np.random.default_rng(1).normal(size=(UNIT_COUNT, 5, SIZE))
EXPECTED = np.einsum("urj,urk->jk", DESIGNS, DESIGNS)


def measure_information(designs, jump):
    """Return the information, and the number of scores of each unit that it took."""
    evaluation_counts = []

    def compute_scores(offsets, indices):
        evaluation_counts.append(len(offsets) * len(indices))
        means = np.exp(np.einsum("urj,pj->pur", designs[indices], offsets))
        scores = np.einsum("urj,pur->puj", designs[indices], 1 - means)
        return scores + jump * ((offsets[:, 2, None] > 0) & (indices == 4))[..., None]

    theta = np.zeros(SIZE)
    coordinates = Coordinates(list("abcdefg"), [CoordinateKind.REAL] * SIZE, theta)
    at_theta = Derivatives(np.zeros((UNIT_COUNT, SIZE)), np.einsum("urj,urk->jk", designs, designs), None)
    differences = ScoreDifferences(compute_scores, at_theta, None, coordinates, theta, tolerance=1e-3)
    return differences.compute_information(batch_size=7), sum(evaluation_counts) / UNIT_COUNT


@pytest.mark.parametrize(("jump", "side_count"), [(0.0, 1), (1.0, 2)])
def test_information_takes_the_second_side_only_after_a_jump(jump, side_count):
    information, score_count = measure_information(DESIGNS, jump)
    assert information == pytest.approx(EXPECTED, abs=1e-3 * EXPECTED.max())
    assert score_count == side_count * SIZE


def test_a_score_that_saturates_within_the_steps_leaves_the_other_directions_their_information():
    direction = np.arange(1.0, SIZE + 1)

    def compute_scores(offsets, indices):
        smooth = -np.einsum("urj,urk,pk->puj", DESIGNS[indices], DESIGNS[indices], offsets)
        return smooth - 100 * np.tanh(1e4 * offsets @ direction)[:, None, None] * np.outer(indices == 4, direction)

    theta = np.zeros(SIZE)
    coordinates = Coordinates(list("abcdefg"), [CoordinateKind.REAL] * SIZE, theta)
    at_theta = Derivatives(np.zeros((UNIT_COUNT, SIZE)), EXPECTED, None)
    information = ScoreDifferences(compute_scores, at_theta, None, coordinates, theta, 1e-3).compute_information(7)
    expected = np.linalg.inv(EXPECTED + 1e6 * np.outer(direction, direction))
    assert np.linalg.inv(information).diagonal() == pytest.approx(expected.diagonal(), rel=0.15)


def test_only_a_weak_direction_takes_central_differences():
    designs = DESIGNS.copy()
    designs[..., 0] = designs[..., 1] + designs[..., 2] + 0.003 * designs[..., 0]
    information, score_count = measure_information(designs, 0.0)
    expected = np.linalg.inv(np.einsum("urj,urk->jk", designs, designs))
    assert np.linalg.inv(information).diagonal() == pytest.approx(expected.diagonal(), rel=2e-3)
    assert score_count == SIZE + 2
