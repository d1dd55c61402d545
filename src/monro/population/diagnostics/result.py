"""A fit's diagnostics, each computed on first use and cached."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from monro.compiler import WorkerPool
from monro.data import Dataset, Labels, LloqSpec
from monro.errors import InputError
from monro.formatting import escape_unprintable
from monro.kernels import EventTable
from monro.keywords import guard_keywords
from monro.models import Model
from monro.models.dynamics import Dynamics, time_after_dose
from monro.models.observation_model import Prediction
from monro.population.diagnostics.attrition import (
    UnknownScheduleError,
    create_all_cause_evaluator,
    draw_inputs_given_exits,
    validate_exit_hazards,
)
from monro.population.diagnostics.bins import build_strata
from monro.population.diagnostics.npde import Finding, compute_npde_distances, compute_npde_matrix, run_model_check
from monro.population.diagnostics.predictive_curves import DEFAULT_PERCENTILES, CurveSpec, compute_panels
from monro.population.diagnostics.residuals import compute_cwres, compute_event_npde, compute_iwres
from monro.population.estimation.fitting import evaluate
from monro.population.problem.grouping import condition_on_groups
from monro.population.problem.terminal_checks import list_terminal_endpoints
from monro.population.result.classes import build_class_columns, build_class_name_column
from monro.population.result.fit import Fit
from monro.population.result.individuals import build_individual_columns, read_baseline_covariates
from monro.population.result.parts import Effects
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator, append_classes
from monro.population.simulation.forecast import draw_individual_effects
from monro.population.simulation.generators import create_generator
from monro.population.simulation.group_effects import IndependentSubjects
from monro.population.simulation.history_detection import HistoryError, detect_derived_columns
from monro.population.simulation.records import (
    ColumnArrays,
    append_covariate_columns,
    build_key_columns,
    clear_observations,
)
from monro.population.simulation.result import Simulation, convert_percentiles
from monro.population.simulation.simulator import MAX_VALUE_COUNT, MIN_DIAGNOSTIC_REPLICATES, PopulationSimulator
from monro.validation import validate_integer

if TYPE_CHECKING:
    import pandas as pd

_AXIS_ATTRIBUTES = {"TIME": "time", "TAD": "time_after_dose", "PRED": "pred", "IPRED": "ipred"}


def _choose_replicate_count(fit: Fit) -> int:
    """Return 1,000, or fewer if the simulation would exceed 20 million values."""
    values_per_replicate = fit.observations + fit.subjects * len(fit.fitted_model.parameters) // 2
    target_count = int(np.clip(20_000_000 // values_per_replicate, 200, 1000))
    return max(min(target_count, MAX_VALUE_COUNT // values_per_replicate), MIN_DIAGNOSTIC_REPLICATES)


@guard_keywords
class Diagnosis:
    """A fit's diagnostics, as returned by `diagnose`. Each is computed on first use, and all share one simulation.

    Its text form is the model check, with one sentence per endpoint. Arrays have one element per observation, in the
    order of `rows`.

    Attributes
    ----------
    fit
        The fit that is checked.
    model
        The model at the fit's estimates.
    data
        The fit's data.
    replicates
        The number of simulated studies.
    seed
        The seed of the simulation and of the randomised residuals.
    lloq
        The lower limits of quantification that were passed to `diagnose`, or None.
    threads
        The number of threads, or None for all available cores.
    rows
        The index in `data` of each observation.
    endpoint
        Each observation's index in `model.observations`.
    subject
        Each observation's index in `data.ids`.
    time
        Each observation's TIME.
    dv
        Each observation's DV.
    censored
        Each observation's CENS.
    """

    def __init__(self, fit: Fit, replicates: int | None, seed: int, lloq: LloqSpec, threads: int | None) -> None:
        self.fit = fit
        self.model = fit.fitted_model
        self.data = fit.data
        self.seed = validate_integer("seed", seed, 0)
        replicate_count = _choose_replicate_count(fit) if replicates is None else replicates
        self.replicates = validate_integer("replicates", replicate_count, MIN_DIAGNOSTIC_REPLICATES)
        self.lloq = lloq
        self.threads = threads
        self._tolerance, self._is_grouped = fit.settings.tolerance, bool(self.model.parameter_index.group_levels)
        self._event_table = EventTable(self.model, self.data)
        self.rows = self._event_table.rows
        self.endpoint = self._event_table.endpoint
        self.subject = self.data.subject[self.rows]
        self.time = self.data.time[self.rows]
        self.dv = self.data.dv[self.rows]
        self.censored = self.data.censored[self.rows]

    def __repr__(self) -> str:
        lines = [escape_unprintable(str(finding)) for finding in self.findings]
        return "\n".join(lines) or self.simulation_failure or "No endpoint's observation model can be simulated."

    @cached_property
    def effects(self) -> Effects:
        """Each subject's conditional distribution. It is computed here if the fit was interrupted and has none."""
        if not np.isnan(self.fit.effects.modes).any() and (self.fit.effects.groups or not self._is_grouped):
            return self.fit.effects
        method, tolerance = self.fit.settings.refit_method, self._tolerance
        return evaluate(
            self.model, self.data, method=method, check_exact=False, threads=self.threads, tolerance=tolerance
        ).effects

    @cached_property
    def _simulator(self) -> tuple[PopulationSimulator, str]:
        """The simulator and `simulation_failure`. After a failure, the simulator draws no observations."""
        create_simulator = partial(PopulationSimulator, self.model, self.data, self._tolerance, for_diagnostics=True)
        try:
            derived_columns = detect_derived_columns(self.model, self.data)
            validate_exit_hazards(self.model, derived_columns)
            return create_simulator(derived_columns), ""
        except (HistoryError, UnknownScheduleError) as error:
            warnings.warn(f"There are no NPDE and no predictive check. {error}", stacklevel=2)
            return create_simulator([], with_residual=False), str(error)

    @property
    def simulation_failure(self) -> str:
        """Why the study cannot be simulated, if that is due to a dependence on earlier DVs, or ""."""
        return self._simulator[1]

    @cached_property
    def simulation(self) -> Simulation:
        """The replicates of the study, simulated at the fit's estimates.

        With terminal events, `dv` and `ipred` have every sample, and are conditional on the data's terminal rows.
        """
        simulate = partial(self._simulator[0].simulate_replicates, self.replicates, self.seed, lloq=self.lloq)
        with WorkerPool(self.threads) as workers:
            simulation = simulate(workers)
            if not (simulation.risk_intervals and self._inputs_given_exits is not None):
                return simulation
            conditional = simulate(workers, kernel_inputs=self._inputs_given_exits)
        return replace(simulation, dv=conditional.dv, ipred=conditional.ipred)

    @cached_property
    def _inputs_given_exits(self) -> FloatArray | None:
        if not 0 < len(list_terminal_endpoints(self.model)) < len(self.model.observations):
            return None
        with WorkerPool(self.threads) as workers:
            return draw_inputs_given_exits(self._evaluator, self.replicates, self.seed, self._tolerance, workers)

    @cached_property
    def design_pred(self) -> FloatArray:
        """The predictions by which the data and the replicates are binned and corrected alike.

        They are `pred` or, if that depends on earlier observations, the replicates' mean IPRED.
        """
        dynamics = self.model.dynamics.select_carried(x.prediction for x in self.model.observation_models)
        is_carried = any(update.uses_observation for update in dynamics.updates)
        if not (is_carried or any(x.is_used for x in self.simulation.derived_columns)):
            return self.pred
        mean_ipred: FloatArray = self.simulation.ipred.mean(axis=0, dtype=float)
        return mean_ipred

    @cached_property
    def imputed_dv(self) -> FloatArray:
        """DV, with each value that was rounded to an interval replaced by a replicate's value in that interval."""
        dv, simulation, limit = self.dv.copy(), self.simulation, self.data.limit[self.rows]
        rounded = np.flatnonzero((self.censored != simulation.limits.censored) & ~np.isnan(limit))
        low, high = np.sort([dv[rounded], limit[rounded]], axis=0)
        is_inside = (low <= simulation.dv[:, rounded]) & (simulation.dv[:, rounded] <= high)
        dv[rounded] = np.where(
            is_inside.any(axis=0), simulation.dv[is_inside.argmax(axis=0), rounded], (low + high) / 2
        )
        return dv

    @cached_property
    def _evaluator(self) -> ModelEvaluator:
        return ModelEvaluator(self._event_table, self._tolerance)

    @cached_property
    def _modes(self) -> FloatArray:
        return append_classes(self.effects.modes, self.effects.classes)

    @cached_property
    def _individual_evaluator(self) -> ModelEvaluator:
        """The evaluator of the model given the estimated group effects."""
        if (groups := self.effects.groups) is None:
            return self._evaluator
        return ModelEvaluator(EventTable(*condition_on_groups(self.model, self.data, groups.shifts)), self._tolerance)

    @cached_property
    def _arguments_at_modes(self) -> FloatArray:
        return self._individual_evaluator.compute_arguments_at_effects(self._modes[..., None])[..., 0]

    @cached_property
    def pred(self) -> FloatArray:
        """The population predictions, with every random effect at 0."""
        return self._evaluator.compute_population_predictions()

    @cached_property
    def ipred(self) -> FloatArray:
        """The individual predictions, at the conditional modes."""
        return self._individual_evaluator.compute_predictions(self._arguments_at_modes)

    @cached_property
    def iwres(self) -> FloatArray:
        """The individual weighted residuals: randomised quantile residuals at the conditional modes."""
        with np.errstate(all="ignore"):
            return compute_iwres(
                self._individual_evaluator, self._arguments_at_modes, create_generator(self.seed, "iwres")
            )

    @cached_property
    def cwres(self) -> FloatArray:
        """The conditional weighted residuals with interaction. They are NaN except on continuous endpoints."""
        with np.errstate(all="ignore"):
            return compute_cwres(self._individual_evaluator, self._modes, self._arguments_at_modes, self.iwres)

    @cached_property
    def _npde_matrix(self) -> NDArray[np.float32]:
        return compute_npde_matrix(self.simulation, self.imputed_dv, create_generator(self.seed, "npde"))

    @cached_property
    def npde(self) -> FloatArray:
        """The normalised prediction distribution errors. They are NaN on an endpoint that cannot be simulated."""
        with np.errstate(all="ignore"):
            npde, rng = self._npde_matrix[:, 0].astype(float), create_generator(self.seed, "events")
            evaluator = create_all_cause_evaluator(self._evaluator)
            for endpoint in self.simulation.risk_intervals:
                inputs = None if self.model.event_models[endpoint].terminal else self._inputs_given_exits
                inputs = self.simulation.kernel_inputs if inputs is None else inputs
                npde[self.endpoint == endpoint] = compute_event_npde(evaluator, endpoint, inputs, rng)
        return npde

    @cached_property
    def time_after_dose(self) -> FloatArray:
        """The time since the latest dose, including additional doses (ADDL). It is NaN if the data have no doses."""
        return compute_time_after_dose(self.data, self.rows, self.model)

    @property
    def epsilon_shrinkage(self) -> dict[str | None, float]:
        """For each continuous endpoint, by its name or None: 1 - the SD of IWRES over the uncensored observations."""
        is_counted, shrinkage = np.isfinite(self.iwres) & (self.censored == 0), {}
        for endpoint, (name, observation_model) in enumerate(self.model.observations):
            if observation_model.is_continuous:
                iwres = self.iwres[is_counted & (self.endpoint == endpoint)]
                shrinkage[name] = 1 - float(iwres.std(ddof=1)) if len(iwres) > 1 else np.nan
        return shrinkage

    @cached_property
    def findings(self) -> list[Finding]:
        """The model check: a Monte Carlo test for each endpoint that can be simulated."""
        simulation, findings = self.simulation, []
        strata, probabilities = build_strata(self.data, self.rows, None), convert_percentiles(DEFAULT_PERCENTILES)
        _, curve_distances = compute_panels(simulation, CurveSpec(self.imputed_dv, self.time, strata, probabilities))
        for endpoint in simulation.simulated_endpoints:
            (name, _), mask = self.model.observations[endpoint], self.endpoint == endpoint
            npde_distances = {}
            if endpoint not in simulation.risk_intervals:
                axes = {"time": self.time, "the prediction": self.design_pred}
                if self.repeatedly_dosed:
                    axes["time after dose"] = self.time_after_dose
                finite_axes = {axis_name: x[mask] for axis_name, x in axes.items() if np.isfinite(x[mask]).all()}
                npde_distances = compute_npde_distances(self._npde_matrix[mask], finite_axes)
            findings.append(run_model_check(name, curve_distances[name], npde_distances, self.npde[mask]))
        return findings

    @property
    def repeatedly_dosed(self) -> bool:
        """Whether any subject receives more than one dose."""
        return is_repeatedly_dosed(self.data)

    @property
    def residuals(self) -> pd.DataFrame:
        """The table that `monro.residuals` returns: one row per observation, in file order."""
        import pandas as pd

        table = pd.DataFrame(append_covariate_columns(build_residual_columns(self), self.data, self.rows))
        return table.sort_values("LINE", kind="stable", ignore_index=True)

    @property
    def subjects(self) -> pd.DataFrame:
        """The table that `monro.subjects` returns: one row per subject."""
        import pandas as pd

        effects = self.effects
        columns: ColumnArrays = {"observations": np.diff(self._event_table.row_starts)}
        columns["minus_2LL"] = effects.contributions
        columns |= build_class_columns(self.model, effects.class_probabilities)
        individuals = (self.fit if effects is self.fit.effects else replace(self.fit, effects=effects)).individuals
        columns |= {name: individuals[name].to_numpy() for name in individuals.columns}
        for index, name in enumerate(effects.names):
            variance = effects.covariances[:, index, index]
            statistics = {
                "mode": effects.modes[:, index],
                "mean": effects.means[:, index],
                "sd": np.sqrt(variance),
                "shrinkage": variance / max(effects.population[index, index], 1e-300),
            }
            columns |= {
                f"{statistic}({name})": np.where(self.fit.influential_effects[:, index], values, np.nan)
                for statistic, values in statistics.items()
            }
        return pd.DataFrame(columns, index=pd.Index(self.data.ids, name="ID"))

    def effect_draws(self, count: int) -> FloatArray:
        """Draw random effects from each subject's conditional distribution.

        Parameters
        ----------
        count
            The number of draws per subject.

        Returns
        -------
        numpy.ndarray
            The (subjects, effects, count) deviations from the typical values, on the normal scale.

        Raises
        ------
        InputError
            If `count` is below 1, or the result would exceed 100 million values.
        ModelError
            If a subject's random effects cannot be sampled.
        """
        return self._draw_effects_and_classes(count)[:, : len(self.effects.names)]

    def _draw_effects_and_classes(self, count: int) -> FloatArray:
        """After the effects come the class, in a mixture, or the shifts of `GroupEffects`."""
        count = validate_integer("draws", count, 1, MAX_VALUE_COUNT // max(self.effects.modes.size, 1))
        with WorkerPool(self.threads) as workers:
            draw_effects = partial(
                draw_individual_effects, draw_count=count, seed=self.seed, tolerance=self._tolerance, workers=workers
            )
            if (groups := self.effects.groups) is None:
                return draw_effects(self._event_table)
            independent = IndependentSubjects(
                self.model, self.data, groups.leave_out_means, groups.leave_out_covariances
            )
            return independent.draw_effects_and_shifts(draw_effects)

    def draws(self, count: int = 100) -> pd.DataFrame:
        """Return `effect_draws` as the table that `monro.conditional_draws` returns.

        Parameters
        ----------
        count
            The number of draws per subject.

        Returns
        -------
        pandas.DataFrame
            Indexed by ID and DRAW: each parameter on its natural scale, and each random effect as `eta(name)`.

        Raises
        ------
        InputError
            If `count` is below 1, or the result would exceed 100 million values.
        ModelError
            If a subject's random effects cannot be sampled.
        """
        import pandas as pd

        draws = self._draw_effects_and_classes(count).transpose(1, 0, 2)
        etas = dict(zip(self.effects.names, draws, strict=False))
        grouped_names = [parameter.name for parameter in self.model.parameter_index.grouped_parameters]
        shifts = dict(zip(grouped_names, draws[len(etas) :], strict=False))
        columns = build_class_name_column(self.model, draws[-1].ravel() if self.model.mixture else None)
        normal_values = {
            x.name: x.convert_to_normal(x.start) + np.transpose(etas.get(x.name, 0.0) + shifts.get(x.name, 0.0))
            for x in self.model.parameters
        }
        classes = draws[-1].T if self.model.mixture else None
        read_covariates, shape = partial(read_baseline_covariates, self.model, self.data), (count, len(self.data.ids))
        individuals = build_individual_columns(self.model, read_covariates, normal_values, classes, shape)
        columns |= {name: x.T.ravel() for name, x in individuals.items()}
        columns |= {f"eta({name})": values.ravel() for name, values in etas.items()}
        index = pd.MultiIndex.from_product([self.data.ids, range(count)], names=["ID", "DRAW"])
        return pd.DataFrame(columns, index=index)


def is_repeatedly_dosed(data: Dataset) -> bool:
    return bool(data.additional.any() or np.bincount(data.subject, data.is_dose).max() > 1)


def compute_time_after_dose(data: Dataset, rows: IntArray, model: Model | None) -> FloatArray:
    """Return the time since the latest dose at the observations `rows`, on the clock of `model`; NaN without doses."""
    if not data.is_dose.any():
        return np.full(len(rows), np.nan)
    observations = ((None, Prediction(time_after_dose)),)
    time_model = Model("time after dose", (), (), (), Dynamics(), observations, None, "")
    if model:
        time_model = replace(time_model, start_time=model.start_time, stream_binding=model.stream_binding)
    no_labels = Labels.create_empty(len(data))
    design = replace(clear_observations(data, rows), endpoint=no_labels, compartment=no_labels)
    return ModelEvaluator(EventTable(time_model, design, "samples"), lane_count=1).compute_population_predictions()


def get_axis_values(diagnosis: Diagnosis, name: str) -> FloatArray:
    """Return TIME, TAD (time after dose), PRED, IPRED or a covariate, at each observation."""
    attribute = _AXIS_ATTRIBUTES.get(name.upper())
    values = getattr(diagnosis, attribute) if attribute else diagnosis.data.covariate(name)[diagnosis.rows]
    if np.isnan(values).all():
        reason = "the data have no doses" if name.upper() == "TAD" else "the observation model has no prediction"
        raise InputError(f"There is no {name} to plot against, since {reason}. Use TIME.")
    return values


def build_residual_columns(diagnosis: Diagnosis) -> ColumnArrays:
    """Return the columns of `Diagnosis.residuals` before the covariates, in the order of `Diagnosis.rows`."""
    columns: ColumnArrays = {"LINE": diagnosis.data.line[diagnosis.rows]}
    columns |= build_key_columns(diagnosis.model, diagnosis.data, diagnosis.rows, diagnosis.endpoint)
    if diagnosis.data.is_dose.any():
        columns["TAD"] = diagnosis.time_after_dose
    columns["DV"] = diagnosis.dv
    if diagnosis.censored.any():
        columns["CENS"] = diagnosis.censored
    columns |= {
        "PRED": diagnosis.pred,
        "IPRED": diagnosis.ipred,
        "IWRES": diagnosis.iwres,
        "CWRES": diagnosis.cwres,
        "NPDE": diagnosis.npde,
    }
    if (classes := diagnosis.effects.classes) is not None:
        columns |= build_class_name_column(diagnosis.model, classes[diagnosis.subject])
    return columns
