"""Population predictions: the model at its typical values, on every sample row."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Unpack

import numpy as np

from monro.compiler import WorkerPool, find_symbols
from monro.data import DataSource, LloqSpec, ReadOptions
from monro.errors import DataError, InputError, ModelError
from monro.frontends import load_model_and_data
from monro.kernels import EventTable, compile_subject_kernel
from monro.models import Model
from monro.models.columns import DV
from monro.population.problem.class_probabilities import ClassProbabilities
from monro.population.problem.data_checks import validate_design
from monro.population.simulation.regimen_covariates import validate_regimen_covariates
from monro.validation import validate_positive

if TYPE_CHECKING:
    import pandas as pd

PREDICTION_TOLERANCE = 1e-8


def predict(
    model: Model | str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    start: Mapping[str, float] | None = None,
    tolerance: float = PREDICTION_TOLERANCE,
    threads: int | None = None,
    lloq: LloqSpec = None,
    **reading: Unpack[ReadOptions],
) -> pd.DataFrame:
    """Predict every sample row at the model's starting values, with every random effect at 0.

    Parameters
    ----------
    model
        A model, or the path of a model file.
    data
        The doses and samples, in any form that `read` accepts. No DV is needed. For a control stream, the default is
        the file of its $DATA.
    start
        Starting values to override, by label and on the natural scale.
    tolerance
        The ODE solver's relative tolerance, from 1e-12 to 0.1.
    threads
        The number of threads. The default is the number of available cores.
    lloq
        The lower limit of quantification, as in `read`.
    **reading
        Options of `read` for `data`.

    Returns
    -------
    pandas.DataFrame
        ID, TIME and PRED, with one row per sample in file order. A mixture adds `PRED(name)` for each class, and its
        PRED is their mean, weighted by the classes' probabilities.

    Raises
    ------
    InputError
        If an option is invalid.
    DataError
        If the data are invalid or have no sample rows.
    ModelError
        If the model cannot be solved for a subject, or a prediction is NaN.
    """
    import pandas as pd

    if not 1e-12 <= validate_positive("tolerance", tolerance) <= 0.1:
        raise InputError(f"tolerance={tolerance:g} is out of range; give a number from 1e-12 to 0.1.")
    model, dataset = load_model_and_data(model, data, lloq, reading)
    model = model.starting_at(start or {})
    validate_regimen_covariates(dataset, model, lloq)
    event_table = EventTable(model, dataset, rows="samples")
    validate_design(event_table)
    if not len(event_table.rows):
        raise DataError(
            f"{dataset.source} has no sample rows. Add a row with EVID 0 and no dose at each time to predict."
        )
    predictions_and_states = [*(x.prediction for x in model.observation_models), *model.dynamics.state_formulas]
    carried_symbols = {x.symbol for x in model.dynamics.carried}.intersection(find_symbols(predictions_and_states))
    if not dataset.observed.any() and DV in model.dynamics.trace_inputs(carried_symbols):
        raise DataError(
            f"{dataset.source} has no observations, and the model's predictions depend on earlier ones through a "
            "carried variable. Give their DV, or use simulate, which draws them."
        )
    kernel = compile_subject_kernel(
        event_table, lambda observation_model, _: [observation_model.prediction], with_likelihood=False, lane_count=1
    )
    inputs = np.zeros((event_table.input_count, len(model.class_models)))
    if model.mixture:
        inputs[event_table.class_input] = np.arange(inputs.shape[1])
    for index, parameter in enumerate(model.parameters):
        inputs[index] = parameter.convert_to_normal(parameter.start)
    with WorkerPool(threads) as workers:
        output = kernel.run_subjects(inputs, tolerance=tolerance, workers=workers)
    if len(failed_subjects := np.flatnonzero(output.failed.any(axis=1))):
        others = f" (nor for {len(failed_subjects) - 1} more)" if len(failed_subjects) > 1 else ""
        raise ModelError(
            f"{dataset.where(dataset.starts[failed_subjects[0]])}: the model cannot be solved for this "
            f"subject{others}. A state blows up, is not a number or has no steady state; a lag or a duration is "
            "negative; or the solver reached its step limit. Check the equations and the parameter values."
        )
    file_order = np.argsort(dataset.line[event_table.rows], kind="stable")
    rows, by_class = event_table.rows[file_order], output.recorded[file_order, 0]
    predictions, class_columns = by_class[:, 0], {}
    if model.mixture:
        predictions = ClassProbabilities(event_table).average_classes(by_class, dataset.subject[rows])
        class_columns = {f"PRED({name})": x for name, x in zip(model.mixture.names, by_class.T, strict=True)}
    if len(nan_rows := rows[np.isnan(predictions)]):
        others = f" (nor on {len(nan_rows) - 1} more)" if len(nan_rows) > 1 else ""
        raise ModelError(
            f"{dataset.where(nan_rows[0])}: the prediction is not a number on this row{others}. Look for 0/0, or "
            "the logarithm, root or power of a negative number; mo.where can give such rows another formula."
        )
    ids = pd.Index(dataset.ids).take(dataset.subject[rows])
    return pd.DataFrame({"ID": ids, "TIME": dataset.time[rows], "PRED": predictions, **class_columns})
