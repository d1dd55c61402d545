"""Rejection of data that have a likelihood under the model, but cannot mean what the model takes them for.

The public functions call these on new data. `EventTable` does not, so that a stored fit always opens.
"""

from __future__ import annotations

import numpy as np

from monro.compiler import Expr, evaluate_graph, find_symbols, sort_topologically
from monro.data import Dataset
from monro.data.censoring import LLOQ_REMEDY, find_flag_columns, find_mdv_rows, list_dropped_keys
from monro.data.columns import BoolArray, FloatArray, IntArray
from monro.data.dataset import CONTROL_STREAM_KEY, EVID_SAMPLE
from monro.data.headings import normalise_heading, resolve_heading
from monro.data.missing_codes import find_missing_codes, find_missing_observations
from monro.data.options import format_option
from monro.formatting import format_list, format_number
from monro.kernels import EventTable
from monro.kernels.matching import find_dosed_sources, match_doses, validate_sample_compartments
from monro.models import Model
from monro.models.expression_tree import collect_expressions
from monro.population.problem.error_checks import reject_unused_groups, validate_error_order
from monro.population.problem.terminal_checks import validate_terminal_events
from monro.population.problem.validation import validate_censoring_limits
from monro.population.result.influence import InfluenceAnalysis

_COMPARISONS = ("less", "less_equal", "equal")
# The largest value that is noise around 0, in SDs. The SD is estimated from the sign with the smaller sum of squares.
_MAX_NOISE_SDS = 8


def validate_design(event_table: EventTable) -> None:
    """Raise `DataError` for a sample's compartment, order or covariate value that the model would misread."""
    model, dataset = event_table.model, event_table.dataset
    validate_sample_compartments(model, dataset, event_table.rows, event_table.endpoint)
    validate_error_order(event_table)
    for column in model.columns:
        if column.levels or not (is_code := find_missing_codes(values := column.read_values(dataset))).any():
            continue
        is_code &= ~_find_tested_rows(model, column.symbol, values, is_code)
        if is_code.any() and column.symbol not in find_symbols(collect_expressions(model.mixture)):
            is_code &= InfluenceAnalysis(event_table, {column.symbol}).find_influential_rows()[column.symbol]
        if is_code.any():
            reject_missing_codes(dataset, column.name, values, is_code)


def validate_observations(event_table: EventTable) -> None:
    """Raise `DataError` for observations that would be scored as something that they are not."""
    dataset = event_table.dataset
    _reject_uncensored_flags(event_table.model, dataset)
    validate_censoring_limits(event_table)
    if CONTROL_STREAM_KEY not in dataset.conventions:  # A stream's code may give such rows a meaning.
        remedy = "That is a code for a missing value. Write '.', or remove such rows with --ignore (ignore=)."
        dataset.reject_rows(np.flatnonzero(find_missing_observations(dataset.dv)), "DV", remedy, dataset.dv)
        _reject_undosed_samples(event_table)
    reject_unused_groups(event_table)
    validate_terminal_events(event_table.model, dataset, event_table.rows, event_table.endpoint)


def reject_missing_codes(dataset: Dataset, name: str, values: FloatArray, is_code: BoolArray) -> None:
    """Raise `DataError` for the first row of the covariate `name` in the mask `is_code`, unless `drop` names it."""
    heading = resolve_heading(name, dataset.columns, dataset.roles, dataset.source)
    if (rows := np.flatnonzero(is_code)).size and normalise_heading(heading) not in list_dropped_keys(dataset):
        code = format_number(values[rows[0]])
        remedy = (
            f"That is a code for a missing value, and would be used as a number. Write '.', which takes the subject's "
            f"value from another row; remove such rows with {format_option('ignore', f'{name}={code}')}; or impute "
            f"it in the model, as in mo.where({name} == {code}, VALUE, {name}). If it is a measured value, give "
            f"{format_option('drop', heading)}, which keeps the covariate and gives its cells no special meaning."
        )
        dataset.reject_rows(rows, name, remedy, values)


def _find_tested_rows(model: Model, symbol: Expr, values: FloatArray, is_code: BoolArray) -> BoolArray:
    """Return the rows whose code some condition of the model, such as `WT < 0`, separates from every other value."""
    # Without other values, as for one patient, 1 stands for them.
    other_values, is_tested = np.ones(1) if is_code.all() else values[~is_code], np.zeros(len(values), bool)
    for node in sort_topologically(model.formulas):
        if node.op in _COMPARISONS and set(find_symbols([node])) == {symbol}:
            results, other_results = (evaluate_graph([node], {symbol: x})[0] for x in (values, other_values))
            is_tested |= ~np.isin(results, other_results)
    return is_tested


def find_unused_flag_columns(model: Model, dataset: Dataset) -> dict[str, BoolArray]:
    """Return the result of `find_flag_columns`, without the columns that are covariates of `model`."""
    used_keys = {normalise_heading(dataset.roles.get(column.name.upper(), column.name)) for column in model.columns}
    return {x: flags for x, flags in find_flag_columns(dataset).items() if normalise_heading(x) not in used_keys}


def _reject_uncensored_flags(model: Model, dataset: Dataset) -> None:
    for heading, is_flagged in find_unused_flag_columns(model, dataset).items():
        is_ignored = is_flagged & (dataset.evid == EVID_SAMPLE) & (dataset.censored == 0) & ~find_mdv_rows(dataset)
        remedy = (
            f"It flags a value below the limit of quantification. To censor such rows, {LLOQ_REMEDY}. To exclude "
            f"them, use --ignore (ignore=). To ignore the flag, give {format_option('drop', heading)}."
        )
        dataset.reject_rows(np.flatnonzero(is_ignored), heading, remedy)


def _reject_undosed_samples(event_table: EventTable) -> None:
    """Reject measured values whose prediction is 0 for lack of a dose, except pre-dose samples and noise."""
    model, dataset = event_table.model, event_table.dataset
    dose_rows = match_doses(model, dataset)
    for endpoint, observation_model in enumerate(model.observation_models if dose_rows else ()):
        if not observation_model.is_continuous or not (sources := find_dosed_sources(model, observation_model)):
            continue
        is_dose = np.zeros(len(dataset), bool)
        for state in sources & dose_rows.keys():
            is_dose[dose_rows[state]] = True
        rows = _select_undosed_rows(dataset, event_table.rows[event_table.endpoint == endpoint], is_dose)
        if not len(rows := rows[~_is_noise_around_zero(dataset.dv[rows])]):
            continue
        subjects = np.flatnonzero(np.bincount(dataset.subject[rows]))
        unsampled = np.flatnonzero(~np.logical_or.reduceat(dataset.evid == EVID_SAMPLE, dataset.starts[:-1]))
        remedy = (
            "No dose precedes it, so its prediction is exactly 0 at any parameter values. Subjects with such samples: "
            f"{format_list([dataset.ids[subject] for subject in subjects])}. "
        )
        if len(unsampled):
            remedy += f"Subjects without samples: {format_list([dataset.ids[subject] for subject in unsampled])}. "
        remedy += (
            "Check the ID and TIME of the dose rows, or remove the samples with --ignore (ignore=). For a placebo, "
            "add a dose row with EVID 1 and AMT 0."
        )
        dataset.reject_rows(rows, "DV", remedy, dataset.dv)


def _is_noise_around_zero(values: FloatArray) -> BoolArray:
    """Return which `values` are of the size that both signs reach, as a placebo group's changes from baseline are."""
    sum_of_squares = min(np.sum(values[values > 0] ** 2), np.sum(values[values < 0] ** 2))
    is_noise: BoolArray = np.abs(values) < _MAX_NOISE_SDS * np.sqrt(2 * sum_of_squares / max(len(values), 1))
    return is_noise


def _select_undosed_rows(dataset: Dataset, rows: IntArray, is_dose: BoolArray) -> IntArray:
    """Return the measured `rows` of subjects without doses, and of periods with a time course that no dose precedes."""
    periods = dataset.period_indices
    latest_doses = np.maximum.accumulate(np.where(is_dose, np.arange(len(dataset)), -1))[rows]
    follows_dose = (latest_doses >= 0) & (periods[latest_doses] == periods[rows])
    is_dosed_period = np.bincount(periods[rows], follows_dose) > 0
    rows = rows[~is_dosed_period[periods[rows]] & (dataset.censored[rows] != 1)]
    nonzero_rows = rows[dataset.dv[rows] != 0]
    is_later = (np.diff(periods[nonzero_rows]) == 0) & (np.diff(dataset.time[nonzero_rows]) != 0)
    has_dose = np.logical_or.reduceat(is_dose, dataset.starts[:-1])
    is_undosed: BoolArray = ~has_dose[dataset.subject[rows]] | np.isin(
        periods[rows], periods[nonzero_rows[1:][is_later]]
    )
    undosed_rows: IntArray = rows[is_undosed]
    return undosed_rows
