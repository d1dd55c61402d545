"""What multistart concludes from one candidate."""

from types import SimpleNamespace

import numpy as np
from known_objectives import KEY, create_coordinates

from monro.optimisation.constraints import compute_constraints
from monro.optimisation.coordinates import CoordinateKind
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.candidate import Candidate


def test_a_determined_product_counts_as_a_move_and_an_idle_parameter_does_not():
    theta, coordinates = np.array([10.0, 4.0, 20.0]), create_coordinates([0, 0, 0], [CoordinateKind.LOG] * 3)
    constraints = compute_constraints(coordinates, theta, 500 * np.outer([1.0, 1, 0], [1, 1, 0]))
    route = SimpleNamespace(problem=SimpleNamespace(parameterisation=SimpleNamespace(typical=slice(3))))
    candidate = Candidate(OptimiserState(theta, None), constraints, None, True, False, route, None, KEY)
    np.testing.assert_allclose(candidate.compute_determined_displacement(), [7, 7, 0], atol=1e-9)
