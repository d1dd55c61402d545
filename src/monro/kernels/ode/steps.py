"""One step of each ODE method, as formulas. Each returns the new values and an estimate of their local error."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

from monro.compiler import Expr, Value, convert_to_expr, is_constant, sqrt, sum_terms
from monro.kernels.workspace import StateValues

# The time derivatives of the states, given an index into the method's nodes and the states' values.
RightHandSide = Callable[[int, StateValues], StateValues]

# Cash and Karp (1990), orders 5 and 4. Dormand and Prince's pair needs a seventh stage after every dose or sample.
CASH_KARP_NODES = (Fraction(1, 5), Fraction(3, 10), Fraction(3, 5), Fraction(1), Fraction(7, 8))
_CASH_KARP_MATRIX = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (3 / 10, -9 / 10, 6 / 5),
    (-11 / 54, 5 / 2, -70 / 27, 35 / 27),
    (1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096),
)
_FIFTH_ORDER_WEIGHTS = (37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771)
_FOURTH_ORDER_WEIGHTS = (2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4)

# Hairer and Wanner's RODAS, orders 4 and 3, L-stable. The first node is for the finite difference in time.
ROSENBROCK_NODES = (3e-7, 0.386, 0.21, 0.63, Fraction(1))
_RODAS_GAMMA = 0.25
_RODAS_WEIGHTS = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_RODAS_A = (
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _RODAS_WEIGHTS,
    (*_RODAS_WEIGHTS, 1.0),
)
_RODAS_C = (
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)
_RODAS_D = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)

INTERIOR_NODE_COUNT = max(len(CASH_KARP_NODES), len(ROSENBROCK_NODES)) - 1  # Each method has the node 1.


def compute_error_norm(errors: Sequence[Expr]) -> Expr:
    """Return the Euclidean norm of non-negative `errors`. It bounds each, and unlike their maximum it is smooth."""
    return errors[0] if len(errors) == 1 else sqrt(sum_terms(x * x for x in errors))


def _combine_stages(weights: Sequence[float], stages: Sequence[StateValues], state: int, base: Value = 0.0) -> Expr:
    return sum_terms([base, *(weight * stage[state] for weight, stage in zip(weights, stages, strict=True))])


def take_cash_karp_step(
    start: StateValues, start_derivatives: StateValues, step_size: Expr, right_hand_side: RightHandSide
) -> tuple[StateValues, StateValues]:
    stages = [{i: step_size * x for i, x in start_derivatives.items()}]
    for node_index, weights in enumerate(_CASH_KARP_MATRIX):
        point = {i: _combine_stages(weights, stages, i, x) for i, x in start.items()}
        stages.append({i: step_size * x for i, x in right_hand_side(node_index, point).items()})
    error_weights = [a - b for a, b in zip(_FIFTH_ORDER_WEIGHTS, _FOURTH_ORDER_WEIGHTS, strict=True)]
    end = {i: _combine_stages(_FIFTH_ORDER_WEIGHTS, stages, i, x) for i, x in start.items()}
    return end, {i: _combine_stages(error_weights, stages, i) for i in start}


def take_rosenbrock_step(
    start: StateValues,
    start_derivatives: StateValues,
    step_size: Expr,
    right_hand_side: RightHandSide,
    jacobian: Mapping[tuple[int, int], Expr],
    is_time_dependent: bool,
) -> tuple[StateValues, StateValues]:
    """`is_time_dependent` says whether `right_hand_side` depends on its node, as well as on the states' values."""
    inverse_step = 1 / step_size
    matrix = {key: -x for key, x in jacobian.items()}
    matrix |= {(i, i): inverse_step * (1 / _RODAS_GAMMA) + matrix.get((i, i), 0.0) for i in start}
    solve_system = _factorise_sparse_matrix(matrix, list(start))
    # The partial derivative of the right-hand side with respect to time, multiplied by the step size.
    time_terms = dict.fromkeys(start, convert_to_expr(0.0))
    if is_time_dependent:
        shifted = right_hand_side(0, start)
        time_terms = {i: (shifted[i] - start_derivatives[i]) * (1 / ROSENBROCK_NODES[0]) for i in start}
    stages = [solve_system({i: start_derivatives[i] + _RODAS_D[0] * time_terms[i] for i in start})]
    for stage, (weights, corrections) in enumerate(zip(_RODAS_A, _RODAS_C, strict=True), 1):
        point = {i: _combine_stages(weights, stages, i, x) for i, x in start.items()}
        derivatives = right_hand_side(min(stage, 4), point)
        stage_vector = {
            i: derivatives[i] + _RODAS_D[stage] * time_terms[i] + inverse_step * _combine_stages(corrections, stages, i)
            for i in start
        }
        stages.append(solve_system(stage_vector))
    return {i: point[i] + stages[-1][i] for i in start}, stages[-1]


def _factorise_sparse_matrix(
    matrix: Mapping[tuple[int, int], Expr], states: list[int]
) -> Callable[[StateValues], StateValues]:
    """Return the solver of a sparse LU factorisation, with diagonal pivots in order of minimum fill-in.

    Lanes cannot exchange rows. A small pivot increases the error estimate instead, which reduces the step size until
    the diagonal dominates.
    """
    entries = {key: x for key, x in matrix.items() if not is_constant(x, 0)}
    pivots: list[tuple[int, Expr, StateValues, StateValues]] = []
    while states:
        k = min(states, key=lambda k: sum((i, k) in entries for i in states) * sum((k, j) in entries for j in states))
        states = [i for i in states if i != k]
        inverse_pivot = 1 / entries[k, k]
        lower_column = {i: entries[i, k] * inverse_pivot for i in states if (i, k) in entries}
        upper_row = {j: entries[k, j] for j in states if (k, j) in entries}
        for i, multiplier in lower_column.items():
            entries.update({(i, j): entries.get((i, j), 0.0) - multiplier * x for j, x in upper_row.items()})
        pivots.append((k, inverse_pivot, lower_column, upper_row))

    def solve_system(vector: StateValues) -> StateValues:
        x = dict(vector)
        for k, _, lower_column, _ in pivots:
            x.update({i: x[i] - multiplier * x[k] for i, multiplier in lower_column.items()})
        for k, inverse_pivot, _, upper_row in reversed(pivots):
            x[k] = (x[k] - sum_terms(entry * x[j] for j, entry in upper_row.items())) * inverse_pivot
        return x

    return solve_system
