"""Helpers for the kernels' tests: small data sets, kernel runs, and SciPy's solution for a list of doses."""

import itertools

import numpy as np
from scipy.integrate import solve_ivp

import monro as mo
from monro.kernels import EventTable, compile_subject_kernel

DEFAULT_COLUMNS = {"ID": 1, "AMT": 0, "EVID": 0, "RATE": 0, "II": 0, "ADDL": 0, "SS": 0}


def make_dose(time, amount=100, **columns):
    return {"TIME": time, "AMT": amount, "EVID": 1, **columns}


def make_samples(*times, **columns):
    return [{"TIME": time, **columns} for time in times]


def build_dataset(*parts, **options):
    rows = [DEFAULT_COLUMNS | row for part in parts for row in (part if isinstance(part, list) else [part])]
    names = dict.fromkeys(name for row in rows for name in row)
    return mo.read({name: [row.get(name, np.nan) for row in rows] for name in names}, **options)


def predict_rows(model, *parts, tolerance=1e-9, start=None, **options):
    return mo.predict(model, build_dataset(*parts, **options), tolerance=tolerance, start=start)["PRED"].to_numpy()


def run_draws(model, data, tolerance=1e-9, workers=None, **values):
    """Run the 32-lane kernel with one draw for each element of `values`, the parameters on their natural scale."""
    event_table = EventTable(model, data, rows="samples")
    kernel = compile_subject_kernel(
        event_table, lambda observation_model, censored: [observation_model.prediction], with_likelihood=False
    )
    inputs = np.broadcast_arrays(
        *(p.convert_to_normal(np.atleast_1d(values.get(p.name, p.start))) for p in model.parameters)
    )
    return kernel.run_subjects(np.array(inputs, float), tolerance=tolerance, workers=workers)


def integrate_with_scipy(compute_derivatives, start, doses, times, method="DOP853", start_time=0.0):
    """Return the states at `times`. A dose is (time, state, amount, duration), and precedes a sample at its time."""
    breakpoints = sorted(
        {start_time, *times, *(t + x for t, _, _, duration in doses for x in (0, duration) if t + x <= max(times))}
    )
    state, states_by_time = np.array(start, float), {}
    for current_time, next_time in itertools.pairwise([*breakpoints, None]):
        inflow = np.zeros(len(state))
        for time, target, amount, duration in doses:
            if duration == 0 and time == current_time:
                state[target] += amount
            elif time <= current_time < time + duration:
                inflow[target] += amount / duration
        states_by_time[current_time] = state.copy()
        if next_time is not None:
            solution = solve_ivp(
                lambda t, y, inflow=inflow: compute_derivatives(t, y) + inflow,
                (current_time, next_time),
                state,
                method,
                rtol=1e-11,
                atol=1e-14,
            )
            state = solution.y[:, -1]
    return np.array([states_by_time[time] for time in times])
