"""The memory that the sampler's compiled functions share with Python.

A *unit* is one subject under one start (one value of theta). Throughout this package, d is the number of random
effects and n the number of active inputs. A *block* is one draw in each lane.
"""

from typing import Generic, NamedTuple, TypeVar

from monro.compiler import Expr

MAX_BLOCK_COUNT = 64
# When lanes hold finite differences, the last lane holds the point that they are taken at.
DIFFERENCE_LANES = 31
# The number of local proposals for a conditional distribution that one proposal does not cover.
LOCAL_PROPOSAL_COUNT = 4
# In `occasion_draws`: an occasion's candidates in each lane, which are a power of two and one more.
CANDIDATE_COUNT = 9
OCCASION_DRAW_ARGUMENTS: dict[str, type] = {"key": int, "block_count": int}

# An array in Python, and a buffer in a kernel.
Integers = TypeVar("Integers")
Floats = TypeVar("Floats")
Size = TypeVar("Size", int, Expr)


class SamplerArrays(NamedTuple, Generic[Integers, Floats]):
    """The sampler's inputs and state. A *location-scale* is a centre (d,) followed by a Cholesky factor (d, d)."""

    # d, n, kernel inputs, values recorded per row, the subject kernel's address, independent inputs; and the addresses,
    # or 0, of `measure_span`, `draw_occasions` and the derivative kernel.
    sizes: Integers
    event_table: Integers
    row_starts: Integers
    input_indices: Integers  # (n,)
    basis_order: Integers  # (n,): the independent inputs of `InputBasis`, and then the dependent ones
    occasion_rows: Integers  # (subjects, d, 2); see `find_occasion_rows`
    segments: Integers  # see `find_segments`
    prior_starts: Integers  # (d,): the first effect that each may be correlated with
    lattice_generators: Integers
    lattice_points: Integers
    subject_index: Integers  # per unit
    start_index: Integers  # per unit
    stream_index: Integers  # per unit: units with equal indices get the same random numbers
    local_proposal_index: Integers  # per unit: its row of `local_proposals`, or -1

    settings: Floats  # the subject kernel's
    basis_weights: Floats  # `InputBasis.weights`
    local_proposals: Floats  # (rows, LOCAL_PROPOSAL_COUNT) location-scales
    difference_steps: Floats  # (n,) for the Jacobian, then a block of padding
    fixed_effect_step_fraction: Floats  # (1,) shortens the gradient's step in fixed-effect-only inputs

    # Per start.
    typical_inputs: Floats
    prior_factor: Floats  # (d, d), Cholesky
    prior_precision: Floats  # (d, d)

    # Per unit.
    chain_state: Floats
    mode: Floats
    mean: Floats  # running moments of the conditional distribution
    covariance: Floats
    moment_weights: Floats  # the blocks, and the effective draws, behind those moments
    proposal: Floats  # a location-scale
    latest_moments: Floats  # the mean (d,) and covariance (d, d) of the last draws alone
    swept: Floats  # (n, n + 1); see `add_linearisation`
    gauss_newton: Floats  # (n, n)
    faded_row_counts: Floats  # (d,): the rows after each effect's window; see `effect_windows`
    occasion_span: Floats  # see `occasion_draws`; 0 if the effects are drawn jointly
    covered_effect_count: Floats  # the last effects, whose other modes `occasion_draws` finds without a search
    draw_counts: Floats  # all draws, and those on which the solver failed
    is_feasible: Floats  # 1 if the last linearisation had a finite log-likelihood


INTEGER_ARRAY_COUNT = SamplerArrays._fields.index("settings")


class ScratchArrays(NamedTuple, Generic[Floats]):
    """One thread's working memory."""

    lane_inputs: Floats
    output: Floats
    record: Floats
    kernel_workspace: Floats
    tangent_inputs: Floats
    tangent_output: Floats
    summary: Floats  # log mean weight, mean control variate, effective draws, blocks
    normals: Floats
    whitened: Floats
    draws: Floats
    log_likelihoods: Floats
    weights: Floats
    weighted_deviations: Floats
    resampled: Floats  # d + 1 blocks: the resampled draws and their log-likelihoods
    jacobian: Floats
    gram_row: Floats
    gradient: Floats
    effect_groups: Floats  # see `effect_windows`
    group_sizes: Floats
    group_stops: Floats
    baseline_densities: Floats
    ranked_proposal: Floats  # from here on, for `occasion_draws`
    candidates: Floats
    candidate_densities: Floats
    candidate_weights: Floats
    segment_densities: Floats
    segment_controls: Floats
    lane_jacobian: Floats  # from here on, for the mode search
    lane_factor: Floats


def get_start_shapes(d: Size, input_count: Size) -> dict[str, tuple[Size | int, ...]]:
    """Return the shapes of one start's arrays. Python allocates by them, and kernels index by them."""
    return {"typical_inputs": (input_count,), "prior_factor": (d, d), "prior_precision": (d, d)}


def get_unit_shapes(d: Size, n: Size) -> dict[str, tuple[Size | int, ...]]:
    """Return the shapes of one unit's arrays."""
    return {
        "chain_state": (d,),
        "mode": (d,),
        "mean": (d,),
        "covariance": (d, d),
        "moment_weights": (2,),
        "proposal": (d + 1, d),
        "latest_moments": (d + 1, d),
        "swept": (n, n + 1),
        "gauss_newton": (n, n),
        "faded_row_counts": (d,),
        "occasion_span": (),
        "covered_effect_count": (),
        "draw_counts": (2,),
        "is_feasible": (),
    }
