"""One thread's memory, and the builder of the compiled functions that use it.

The code is the same for every model: sizes are read at run time, and the subject kernel is called by its address.
d is the number of random effects and n the number of active inputs. A *row* is n floats padded to `stride`, a whole
number of vectors, and a matrix is consecutive rows. The effects are L u, where L L' is their covariance matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from monro.compiler import (
    FLOATS,
    INTS,
    LANE_INDEX,
    Buffer,
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    Value,
    log,
    maximum,
    where,
)
from monro.compiler.linalg import (
    emit_back_substitution,
    emit_cholesky,
    emit_dot_product,
    emit_forward_substitution,
    emit_sum,
)

# A *block* is one call of a subject kernel, with one direction or one pair of directions in each lane.
BLOCK_WIDTH = 8
# For pairs, the components of each of the kernel's inputs and results: the value, its derivatives along the first and
# second direction, and its mixed second derivative.
VALUE, ALONG_FIRST, ALONG_SECOND, MIXED, COMPONENT_COUNT = range(5)
PLANE_COUNT = 8

# An array in Python, and a buffer in a kernel.
T = TypeVar("T")
Count = TypeVar("Count", int, Expr)
Arguments = ParamSpec("Arguments")


class Sizes(NamedTuple, Generic[T]):
    """The integers that describe a problem."""

    effect_count: T
    active_count: T
    stride: T
    input_count: T
    terms_per_row: T
    # With frozen weights, a row's first terms are normal residuals. The others add only a square, of either sign.
    precision_term_count: T
    pair_count: T
    effect_pair_count: T  # The first pairs, which give the Hessian over the effects.
    slot_count: T  # The number of blocks whose results fit in memory together.
    record_size: T  # Of one block.
    start_count: T
    settings_count: T
    gradient_kernel: T  # The addresses of the subject kernels.
    hessian_kernel: T
    reverse_kernel: T  # In reverse mode, the sweep that follows `hessian_kernel`.


class SharedArrays(NamedTuple, Generic[T]):
    """What all threads read. The fields before `settings` are integers."""

    sizes: T
    event_table: T
    row_starts: T
    input_indices: T  # (n,)
    # The directions of each pair. The first is an effect.
    first_directions: T
    second_directions: T
    settings: T  # The subject kernel's, and then those for exploration, with a looser tolerance.
    starts: T  # See `list_starts`.


class ScratchArrays(NamedTuple, Generic[T]):
    """One thread's working memory. The fields before `inputs` are integers."""

    subject: T
    slot_blocks: T  # The block whose results each slot holds, or -1.
    gradient_block_count: T
    settings_offset: T
    inputs: T  # The subject kernels' arguments, with `outputs` and `records` for each slot.
    gradient_inputs: T
    gradient_record: T
    extra_output: T
    outputs: T
    records: T
    workspace: T
    prior: T  # See `PriorRows`.
    mode: T  # See `ModeRows`.
    # The linearisation at `point`. A *term* is a recorded value and the information about it, which is its weight.
    point: T
    log_likelihood: T
    gradient: T
    gauss_newton: T  # n rows
    hessian: T  # d rows: minus the second derivatives of the log-likelihood.
    term_values: T
    term_weights: T
    term_variances: T  # The conditional variance of each value.
    term_gradients: T  # A row for each term.
    weight_gradients: T
    # The search; positions and steps are in u.
    trial: T
    position: T
    step: T
    shift: T  # L `step`
    mode_gradient: T  # The log-likelihood's gradient after `shift`.
    factor: T  # (d, d), without padding: the Cholesky factor of I + L' curvature L.
    best_position: T
    best_factor: T
    planes: T  # See `PlaneRows`.
    # Free for any function that calls none but those of this module.
    vectors: T  # 4 rows
    matrices: T  # 2 matrices of d rows
    products: T  # Used by `factorise_curvature`.
    term_rows: T
    adjoint_memory: T  # In reverse mode, the array of an `AdjointMemory`.


class PriorRows(NamedTuple, Generic[T]):
    """One theta: the active inputs of a subject whose effects are zero, and then three matrices."""

    means: T
    factor: T
    transposed_factor: T
    inverse_factor: T


class ModeRows(NamedTuple, Generic[T]):
    """A subject's mode, and the quadratic model of its log-likelihood from which the next search starts."""

    status: T  # Indexed by the constants below.
    effects: T
    offset: T  # The model's gradient where the effects are zero.
    curvature: T  # From here on, matrices of d rows: minus the model's Hessian.
    coupling: T  # Minus the derivative of the model's gradient with respect to the means.
    remainder: T  # `hessian` minus `gauss_newton`, where the former was last computed.


# The log of the likelihood times exp(-u'u / 2), and the length of the last Newton step in conditional SDs. Then 1 if
# the Hessian of that function is negative definite, if the mode is on a kink, and if the last thorough search found
# another mode of similar height.
LOG_DENSITY, DISTANCE, IS_DEFINITE, IS_ON_KINK, IS_MULTIMODAL = range(5)


def count_blocks(lane_count: Count) -> Count:
    return (lane_count + BLOCK_WIDTH - 1) // BLOCK_WIDTH


def index_lanes(block: Expr) -> Expr:
    """Return the index in a row of each lane of `block`."""
    return block * BLOCK_WIDTH + LANE_INDEX


def count_prior_rows(d: Index) -> PriorRows[Index]:
    return PriorRows(1, d, d, d)


def count_mode_rows(d: Index) -> ModeRows[Index]:
    return ModeRows(1, 1, 1, d, d, d)


class ModeKernelBuilder:
    """A function whose first argument is the table of `SharedArrays` and `ScratchArrays`.

    With `has_frozen_weights`, each term is a normal residual whose precision stays at its value at zero effects.
    With `is_reverse_mode`, second derivatives come from a kernel with adjoints, and not from one with pairs.
    """

    def __init__(
        self,
        module: ModuleBuilder,
        subroutines: dict[object, FunctionBuilder],
        has_frozen_weights: bool,
        is_reverse_mode: bool,
        name: str,
        /,
        **signature: type,
    ) -> None:
        self.module, self.subroutines, self.has_frozen_weights = module, subroutines, has_frozen_weights
        self.is_reverse_mode = is_reverse_mode
        f = self.function = module.add_function(name, memory=INTS, **signature)

        def load_buffers(first: int, fields: tuple[str, ...], first_float: str) -> Iterator[Buffer]:
            for index in range(len(fields)):
                is_integer = index < fields.index(first_float)
                yield f.buffers["memory"].load_buffer(first + index, "int" if is_integer else "float")

        self.shared = SharedArrays(*load_buffers(0, SharedArrays._fields, "settings"))
        self.scratch = ScratchArrays(*load_buffers(len(self.shared), ScratchArrays._fields, "inputs"))
        self.sizes = Sizes(*(self.shared.sizes[index] for index in range(len(Sizes._fields))))
        self.effect_count, self.active_count, self.stride = self.sizes[:3]
        self.prior = PriorRows(*self.split_rows(self.scratch.prior, count_prior_rows(self.effect_count)))
        self.mode = ModeRows(*self.split_rows(self.scratch.mode, count_mode_rows(self.effect_count)))
        self.vectors = list(self.split_rows(self.scratch.vectors, (1, 1, 1, 1)))

    def split_rows(self, buffer: Buffer, row_counts: tuple[Index, ...]) -> Iterator[Buffer]:
        """Yield consecutive parts of `buffer` with these numbers of rows."""
        for row_count in row_counts:
            yield buffer
            buffer = self.get_row(buffer, row_count)

    def get_row(self, matrix: Buffer, index: Index) -> Buffer:
        return matrix + index * self.stride

    def select_directions(self, has_all_inputs: Value) -> None:
        """Make the following linearisations cover all the active inputs, or else at least the effects."""
        direction_count = where(has_all_inputs, self.active_count, self.effect_count)
        self.scratch.gradient_block_count[0] = maximum(count_blocks(direction_count), 1)

    def count_terms(self) -> Expr:
        subject, row_starts = self.scratch.subject[0], self.shared.row_starts
        return (row_starts[subject + 1] - row_starts[subject]) * self.sizes.terms_per_row

    def is_precision_term(self, term: Index) -> Expr:
        return term % self.sizes.terms_per_row < self.sizes.precision_term_count

    def assign_rows(self, out: Buffer, compute: Callable[..., Value], *operands: Buffer, row_count: Index = 1) -> None:
        """Set `row_count` rows of `out` to an elementwise function of the `operands`."""
        with self.function.emit_for(row_count * (self.stride // BLOCK_WIDTH)) as index:
            out.lanes[index] = compute(*(operand.lanes[index] for operand in operands))

    def copy_rows(self, out: Buffer, source: Buffer, row_count: Index = 1) -> None:
        self.assign_rows(out, lambda x: x, source, row_count=row_count)

    def compute_dot_product(self, left: Buffer, right: Buffer) -> Expr:
        """Return the dot product of the first d elements."""
        return emit_dot_product(self.function, left, right, self.effect_count)

    def multiply_vector(self, out: Buffer, vector: Buffer, matrix: Buffer) -> None:
        """Write the first d elements of `vector` times the d rows of `matrix` to another row, `out`."""
        multiply_matrices(self, out, vector, 0, 1, matrix, 1, self.effect_count)

    def multiply_rows(self, out: Buffer, rows: Buffer, row_count: Index, matrix: Buffer) -> None:
        """Apply `multiply_vector` to each of `rows`."""
        multiply_matrices(self, out, rows, self.stride, 1, matrix, row_count, self.effect_count)

    def sum_outer_products(self, out: Buffer, left: Buffer, right: Buffer, row_count: Index) -> None:
        """Write the first `row_count` rows of `left`' `right`, which each have a row for each term."""
        multiply_matrices(self, out, left, 1, self.stride, right, row_count, self.count_terms())

    def compute_log_determinant(self) -> Expr:
        """Return the log determinant of the matrix whose Cholesky factor is `scratch.factor`; NaN if it has none."""
        d = self.effect_count
        return 2 * emit_sum(self.function, lambda j: log(self.scratch.factor[j * d + j]), d)


def subroutine(
    emit_body: Callable[Concatenate[ModeKernelBuilder, Arguments], None],
) -> Callable[Concatenate[ModeKernelBuilder, Arguments], None]:
    """Turn calls of `emit_body` into calls of one compiled function. Its arguments are float buffers and scalars."""

    @wraps(emit_body)
    def emit_call(builder: ModeKernelBuilder, /, *args: Arguments.args, **_: Arguments.kwargs) -> None:
        arguments: dict[str, Buffer | Value] = {f"x{index}": x for index, x in enumerate(args)}  # type: ignore[misc]
        if emit_body not in builder.subroutines:
            signature = {name: _get_parameter_type(x) for name, x in arguments.items()}
            options = builder.has_frozen_weights, builder.is_reverse_mode
            callee = ModeKernelBuilder(builder.module, builder.subroutines, *options, emit_body.__name__, **signature)
            parameters = callee.function.buffers | callee.function.scalars
            emit_body(callee, *(parameters[name] for name in signature))  # type: ignore[call-arg, arg-type]
            builder.subroutines[emit_body] = callee.function
        f = builder.function
        f.call_function(builder.subroutines[emit_body], memory=f.buffers["memory"], **arguments)

    return emit_call


def _get_parameter_type(argument: Buffer | Value) -> type:
    if isinstance(argument, Buffer):
        return FLOATS
    is_float = argument.kind == "float" if isinstance(argument, Expr) else isinstance(argument, float)
    return float if is_float else int


@subroutine
def multiply_matrices(
    builder: ModeKernelBuilder,
    out: Buffer,
    left: Buffer,
    row_step: Index,
    column_step: Index,
    right: Buffer,
    row_count: Index,
    inner_count: Index,
) -> None:
    """Write `left` times `right` to `out`. Element (i, k) of `left` is at i * `row_step` + k * `column_step`."""
    f = builder.function
    with f.emit_for(row_count) as i, f.emit_for(builder.stride // BLOCK_WIDTH) as block:
        builder.get_row(out, i).lanes[block] = emit_sum(
            f,
            lambda k: left[i * row_step + k * column_step] * builder.get_row(right, k).lanes[block],
            inner_count,
            shared=False,
        )


@subroutine
def factorise_curvature(builder: ModeKernelBuilder, curvature: Buffer) -> None:
    """Write the Cholesky factor of I + L' `curvature` L to `scratch.factor`. See `is_factorised`."""
    d, half_product = builder.effect_count, builder.scratch.products
    product = builder.get_row(half_product, d)
    builder.multiply_rows(half_product, curvature, d, builder.prior.factor)
    builder.multiply_rows(product, builder.prior.transposed_factor, d, half_product)
    with builder.function.emit_for(d) as j:
        builder.get_row(product, j)[j] += 1
    emit_cholesky(builder.function, lambda i, j: builder.get_row(product, i)[j], builder.scratch.factor, d)


def is_factorised(builder: ModeKernelBuilder) -> Expr:
    """Return whether the last matrix of `factorise_curvature` was positive definite."""
    d, is_valid = builder.effect_count, builder.function.create_variable(True, shared=True)
    with builder.function.emit_for(d) as j:
        pivot = builder.scratch.factor[j * d + j]
        is_valid.set(is_valid.get() & (pivot > 0) & (pivot < float("inf")))
    return is_valid.get()


@subroutine
def substitute_forward(builder: ModeKernelBuilder, vector: Buffer) -> None:
    emit_forward_substitution(builder.function, builder.scratch.factor, vector, builder.effect_count)


@subroutine
def substitute_backward(builder: ModeKernelBuilder, vector: Buffer) -> None:
    emit_back_substitution(builder.function, builder.scratch.factor, vector, builder.effect_count)


@subroutine
def solve_rows(builder: ModeKernelBuilder, rows: Buffer, row_count: Index) -> None:
    """Multiply each of `rows`, in place, by the inverse of the last matrix of `factorise_curvature`."""
    with builder.function.emit_for(row_count) as index:
        substitute_forward(builder, builder.get_row(rows, index))
        substitute_backward(builder, builder.get_row(rows, index))
