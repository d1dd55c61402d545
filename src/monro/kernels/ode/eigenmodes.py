"""The eigenvalues and eigenvectors of a linear system, as formulas in its rate constants.

The matrix is block triangular, with blocks of up to three states. Mode i belongs to the block of state i.
"""

import math
from collections.abc import Sequence

from monro.compiler import Expr, cancel_terms, convert_to_expr, is_constant, sqrt, sum_terms, where
from monro.frozen import frozen_dataclass
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import TIME_SCALE, StateValues

Matrix = list[list[Expr]]

# Eigenvalues with a smaller relative separation lose more than four digits to cancellation, or seven in their
# derivatives. By the order of the derivatives.
_MIN_SEPARATIONS = (1e-4, 4e-4, 5e-3)


@frozen_dataclass
class Eigenmodes:
    """amounts = right @ modal amounts, and modal amounts = left @ amounts. Both matrices omit structural zeros.

    In the lanes of `is_degenerate`, both matrices are the identity and the eigenvalues are 0.
    """

    eigenvalues: StateValues
    right: dict[tuple[int, int], Expr]
    left: dict[tuple[int, int], Expr]
    is_degenerate: Expr


def compute_eigenmodes(structure: OdeStructure, derivative_order: int) -> Eigenmodes:
    zero, blocks, matrix = convert_to_expr(0.0), structure.blocks, structure.matrix
    if not structure.has_modes:
        identity = {(i, i): convert_to_expr(1.0) for i in structure.linear_states}
        return Eigenmodes(
            dict.fromkeys(structure.linear_states, zero), identity, identity, convert_to_expr(True, "bool")
        )
    submatrices = {block: [[matrix.get((i, j), zero) for j in block] for i in block] for block in blocks}
    eigenvalues = {
        mode: eigenvalue
        for block in blocks
        for mode, eigenvalue in zip(block, _compute_eigenvalues(submatrices[block]), strict=True)
    }
    right, left = {}, {}
    is_separated = convert_to_expr(True, "bool")
    for block_index, block in enumerate(blocks):
        for mode in block:
            column, row = _compute_block_eigenvectors(submatrices[block], eigenvalues[mode])
            right_vector, left_vector = dict(zip(block, column, strict=True)), dict(zip(block, row, strict=True))
            for downstream in blocks[block_index + 1 :]:
                if structure.reachability[downstream[0], mode]:
                    coupling = [
                        sum_terms(matrix.get((i, j), zero) * x for j, x in right_vector.items()) for i in downstream
                    ]
                    right_vector |= _solve_shifted(submatrices[downstream], downstream, eigenvalues, mode, coupling)
            for upstream in reversed(blocks[:block_index]):
                if structure.reachability[mode, upstream[0]]:
                    coupling = [
                        sum_terms(x * matrix.get((i, j), zero) for i, x in left_vector.items()) for j in upstream
                    ]
                    transposed = _transpose_matrix(submatrices[upstream])
                    left_vector |= _solve_shifted(transposed, upstream, eigenvalues, mode, coupling)
            right.update({(i, mode): x for i, x in right_vector.items()})
            left.update({(mode, j): x for j, x in left_vector.items()})
            # Close roots of a cubic are themselves inaccurate, so their separation counts twice.
            coupled_modes = [*(right_vector | left_vector), *(block if len(block) == 3 else ())]
            separations = [_compute_separation(eigenvalues[mode], eigenvalues[i]) for i in coupled_modes if i != mode]
            is_separated &= convert_to_expr(math.prod(separations)) > _MIN_SEPARATIONS[derivative_order]
    return Eigenmodes(
        {mode: where(is_separated, eigenvalue, 0.0) for mode, eigenvalue in eigenvalues.items()},
        {(i, j): where(is_separated, x, float(i == j)) for (i, j), x in right.items()},
        {(i, j): where(is_separated, x, float(i == j)) for (i, j), x in left.items()},
        ~is_separated,
    )


def _compute_separation(a: Expr, b: Expr) -> Expr:
    """Return the relative distance of two eigenvalues. It is small if both are negligible on the time scale."""
    a, b = sorted((a, b), key=repr)  # Both argument orders then give the same node.
    return abs(a - b) / (abs(a) + abs(b) + 1 / TIME_SCALE)


def _compute_adjugate(m: Matrix) -> Matrix:
    if len(m) == 1:
        return [[convert_to_expr(1.0)]]
    if len(m) == 2:
        return [[m[1][1], -m[0][1]], [-m[1][0], m[0][0]]]
    return [[m[j - 2][i - 2] * m[j - 1][i - 1] - m[j - 2][i - 1] * m[j - 1][i - 2] for j in range(3)] for i in range(3)]


def _compute_shifted_adjugate(matrix: Matrix, shift: Expr) -> Matrix:
    """Return the adjugate of shift * I - matrix."""
    adjugate = _compute_adjugate(
        [[(shift if i == j else 0.0) - x for j, x in enumerate(row)] for i, row in enumerate(matrix)]
    )
    if len(matrix) == 3:
        for k, minor in enumerate(_compute_minors(matrix)):
            adjugate[k][k] = (shift - (matrix[k - 2][k - 2] + matrix[k - 1][k - 1])) * shift + minor
    return adjugate


def _solve_shifted(
    matrix: Matrix, block: Sequence[int], eigenvalues: StateValues, mode: int, right_hand_side: list[Expr]
) -> StateValues:
    """Solve (eigenvalues[mode] * I - matrix) @ x = right_hand_side, where `matrix` is the submatrix of `block`."""
    inverse_determinant = 1 / convert_to_expr(math.prod(eigenvalues[mode] - eigenvalues[i] for i in block))
    adjugate = _compute_shifted_adjugate(matrix, eigenvalues[mode])
    return {
        i: sum_terms(a * b for a, b in zip(row, right_hand_side, strict=True)) * inverse_determinant
        for i, row in zip(block, adjugate, strict=True)
    }


def _compute_block_eigenvectors(matrix: Matrix, eigenvalue: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return the right and left eigenvectors, scaled to an inner product of 1.

    The shifted adjugate is a multiple of their outer product. Its largest diagonal entry selects a non-zero pair.
    """
    adjugate = _compute_shifted_adjugate(matrix, eigenvalue)
    pivot, right, left = adjugate[0][0], [row[0] for row in adjugate], adjugate[0]
    for k in range(1, len(matrix)):
        is_larger = abs(adjugate[k][k]) > abs(pivot)
        pivot = where(is_larger, adjugate[k][k], pivot)
        right = [where(is_larger, row[k], x) for row, x in zip(adjugate, right, strict=True)]
        left = [where(is_larger, candidate, x) for candidate, x in zip(adjugate[k], left, strict=True)]
    scale = 1 / (pivot * sum_terms(adjugate[k][k] for k in range(len(matrix))))
    return right, [x * scale for x in left]


def _compute_eigenvalues(m: Matrix) -> list[Expr]:
    """Return the eigenvalues of a matrix of up to three rows; NaN for complex ones."""
    trace = sum_terms(m[i][i] for i in range(len(m)))
    if len(m) == 1:
        return [trace]
    if len(m) == 2:
        return _solve_quadratic(trace, _compute_determinant(m), (m[0][0] - m[1][1]) ** 2 + 4 * (m[0][1] * m[1][0]))
    return _solve_cubic(trace, sum_terms(_compute_minors(m)), _compute_determinant(m))


def _compute_minors(m: Matrix) -> list[Expr]:
    """Return the determinant of a matrix of three rows without row and column k, for each k."""
    return [_compute_determinant([[m[i][j] for j in (k - 2, k - 1)] for i in (k - 2, k - 1)]) for k in range(3)]


def _compute_determinant(matrix: Matrix) -> Expr:
    """Expand it along the net losses, if those are the sums of the columns (amounts) or rows (concentrations).

    A diagonal entry has lost the rate of elimination to rounding where the exchange is much faster.
    """
    for m in (matrix, _transpose_matrix(matrix)):
        losses = [
            cancel_terms(column[j], [x for i, x in enumerate(column) if i != j and not is_constant(x, 0)])
            for j, column in enumerate(_transpose_matrix(m))
        ]
        if len(first_row := [loss for loss in losses if loss is not None]) == len(m):
            break
    else:
        first_row = m[0]
    return sum_terms(x * row[0] for x, row in zip(first_row, _compute_adjugate(m), strict=True))


def _transpose_matrix(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _solve_quadratic(root_sum: Expr, root_product: Expr, discriminant: Expr) -> list[Expr]:
    """Return both roots. The one of smaller magnitude comes from the product, which avoids cancellation."""
    difference = sqrt(discriminant)
    dominant_root = 0.5 * (root_sum + where(root_sum < 0, -difference, difference))
    return [dominant_root, root_product / dominant_root]


def _solve_cubic(trace: Expr, minor_sum: Expr, determinant: Expr) -> list[Expr]:
    """Return the roots of a characteristic cubic: the best separated by angle trisection, the others by deflation."""

    def evaluate_cubic(x: Expr) -> Expr:
        return ((x - trace) * x + minor_sum) * x - determinant

    mean = trace * (1 / 3)
    radius = sqrt(mean * mean - minor_sum * (1 / 3))
    triple_angle_cosine = -evaluate_cubic(mean) / (2 * radius**3)
    magnitude = where(abs(triple_angle_cosine) < 1 + 1e-9, abs(triple_angle_cosine), math.nan)
    # Newton's method on 4 c**3 - 3 c = magnitude, from a quadratic approximation.
    cosine = 0.866 + magnitude * (0.1616 - 0.0276 * magnitude)
    for _ in range(2):
        cosine = (8 * cosine**3 + magnitude) / (12 * cosine**2 - 3)
    root = mean + 2 * radius * where(triple_angle_cosine < 0, -cosine, cosine)
    root -= evaluate_cubic(root) / ((3 * root - 2 * trace) * root + minor_sum)
    is_dominant = abs(root) > abs(mean)
    root_product = where(is_dominant, determinant / root, minor_sum - root * (trace - root))
    root_sum = where(is_dominant, (minor_sum - root_product) / root, trace - root)
    return [root, *_solve_quadratic(root_sum, root_product, root_sum * root_sum - 4 * root_product)]
