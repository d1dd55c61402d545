"""An observed allocation path as arrays, and paths that its design gives if the outcome distributions are constant."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from monro.allocation.design import Design
from monro.allocation.history import TrialHistory
from monro.allocation.simulation import TRIALS_PER_BLOCK, count_blocks, make_uniform_source
from monro.allocation.trial_loop import STATE_DRAW, TRIAL_LOOP_SIGNATURE, TrialLoop, check_finite_probabilities
from monro.compiler import FLOATS, LANE_INDEX, Kernel, ModuleBuilder, convert_to_expr, draw_bits, sum_terms, where
from monro.errors import InputError

MIN_PATH_LENGTH = 20  # Patients after the burn-in.
_OUTCOME_DRAW = STATE_DRAW + 1
_VALUES_PER_BATCH = 1 << 19


@dataclass(frozen=True)
class PathBatch:
    """Paths of equal length. `arms` and `outcomes` are (patients, paths), and `probabilities` (arms, patients, paths).

    `is_observed` (patients,) is false for a missing outcome, in every path.
    """

    arms: NDArray[np.float64]
    outcomes: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    is_observed: NDArray[np.bool_]

    @property
    def arm_indicators(self) -> NDArray[np.bool_]:
        """An array (arms, patients, paths)."""
        return np.asarray(self.arms == np.arange(len(self.probabilities))[:, None, None])

    def list_arm_outcomes(self, patients: slice = slice(None)) -> list[NDArray[np.float64]]:
        """Return each arm's observed outcomes among `patients`, in the first path."""
        masks = self.arm_indicators[:, patients, 0] & self.is_observed[patients]
        return [self.outcomes[patients, 0][mask] for mask in masks]


def extract_observed_path(history: TrialHistory) -> PathBatch:
    """Return the path of `history`. It ends at the first look that closes an arm, which changes the target."""
    design = history.design
    closing_counts = [look.patient_count for look in history.list_looks() if set(look.decisions.values()) != {"open"}]
    patient_count = min([history.enrolled_count, *closing_counts])
    if patient_count < design.burn_in_length + MIN_PATH_LENGTH:
        raise InputError(
            f"The path has {patient_count} patients, and a diagnosis needs {design.burn_in_length + MIN_PATH_LENGTH}: "
            f"{MIN_PATH_LENGTH} after the burn-in, before any arm is closed."
        )
    history.compute_statistics()
    path = PathBatch(
        arms=history.arms[:patient_count, None],
        outcomes=history.patient_arrays.outcomes[:patient_count],
        probabilities=history.probabilities[:patient_count].T[:, :, None].copy(),
        is_observed=np.isin(np.arange(patient_count), history.list_observed_indices()),
    )
    for name, outcomes in zip(design.arm_names, path.list_arm_outcomes(), strict=True):
        if not (outcomes.size and (design.is_binary or np.ptp(outcomes))):
            expected = "an outcome" if design.is_binary else "two different outcomes"
            raise InputError(f"A diagnosis needs {expected} on every arm, and arm {name} has {outcomes.size} in all.")
    return path


def _compile_reference_kernel(design: Design) -> Kernel:
    """Each outcome is drawn from the pool of its arm: the `pools[2 k + 1]` values from `pools[pools[2 k]]`."""
    module = ModuleBuilder(TRIALS_PER_BLOCK)
    f = module.add_function(
        "reference", **TRIAL_LOOP_SIGNATURE, pools=FLOATS, out=FLOATS, seed=int, first_block=int, block_count=int
    )
    patient_count, block_count, pools = f.scalars["patient_count"], f.scalars["block_count"], f.buffers["pools"]
    with f.emit_for(block_count) as block_index:
        run_index = (f.scalars["first_block"] + block_index) * TRIALS_PER_BLOCK + LANE_INDEX
        uniform_source = make_uniform_source(draw_bits(2, f.scalars["seed"], run_index))
        loop = TrialLoop(f, design, has_pending_outcomes=True)
        with f.emit_for(patient_count) as patient_index:
            probabilities, indicators = loop.emit_enrolment(patient_index, uniform_source)
            start, length = (
                sum_terms(where(is_arm, pools[2 * k + i], 0) for k, is_arm in enumerate(indicators)) for i in (0, 1)
            )
            offset = convert_to_expr(length * uniform_source(patient_index, _OUTCOME_DRAW), "int")
            outcome = f.buffers["outcomes"].lanes[patient_index] = pools[convert_to_expr(start, "int") + offset]
            loop.emit_observations(patient_index, indicators, outcome)
            for i, value in enumerate([f.buffers["arms"].lanes[patient_index], outcome, *probabilities]):
                f.buffers["out"].lanes[(i * patient_count + patient_index) * block_count + block_index] = value
    return module.compile_kernels()["reference"]


def iterate_reference_paths(
    history: TrialHistory, observed: PathBatch, run_count: int, seed: int
) -> Iterator[PathBatch]:
    """Rerun the design with the observed delays and missing outcomes, resampling each arm's own outcomes."""
    design, patient_count = replace(history.design, looks=None, covariates=()), len(observed.arms)
    pools = observed.list_arm_outcomes()
    if design.is_binary:
        # Half a success and half a failure more, as in the rules' estimates, so that no arm is deterministic.
        pools = [np.concatenate([pool, pool, [0, 1]]) for pool in pools]
    lengths = np.array([len(pool) for pool in pools])
    locations = np.column_stack([2 * len(pools) + np.cumsum(lengths) - lengths, lengths])
    kernel = _compile_reference_kernel(design).bind_arguments(
        patient_count=patient_count,
        lookup_table=design.rule.build_lookup_table(design),
        pools=np.concatenate([locations.ravel(), *pools]),
        seed=seed,
        workspace=np.zeros(1),
        **vars(history.patient_arrays.copy_to_lanes(TRIALS_PER_BLOCK)),
    )
    runs_per_batch = count_blocks(_VALUES_PER_BATCH // (patient_count * design.arm_count) + 1) * TRIALS_PER_BLOCK
    for first_run in range(0, run_count, runs_per_batch):
        path_count = min(runs_per_batch, run_count - first_run)
        out = np.empty((2 + design.arm_count, patient_count, count_blocks(path_count) * TRIALS_PER_BLOCK))
        kernel(first_block=first_run // TRIALS_PER_BLOCK, block_count=count_blocks(path_count), out=out)
        check_finite_probabilities(design, out[2:])
        yield PathBatch(out[0, :, :path_count], out[1, :, :path_count], out[2:, :, :path_count], observed.is_observed)
