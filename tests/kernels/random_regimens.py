"""Random models and regimens, with a reference solution that shares only the equations with the kernels.

The reference is analytic in the inputs, which may be complex: it keeps the order of events that their first column has.
"""

from dataclasses import dataclass

import numpy as np
from kernels.dosing_helpers import build_dataset, make_dose, make_samples
from scipy.integrate import solve_ivp
from scipy.special import loggamma

import monro as mo

STARTS = {"ka": 1.3, "k": 0.35, "a": 0.8, "b": 0.5, "c": 20, "lag": 0.9, "f": 0.7, "d": 2.2, "sd": 0.3}
INTERVAL, STEADY_STATE_DOSE_COUNT = 12, 25


def _compute_binding(x, p):
    flux = 3 * p["a"] * x[0] * (p["c"] - x[1]) - 100 * p["b"] * x[1]
    return [-p["k"] * x[0] - flux, flux - p["ka"] * x[1]]


# The number of states and their derivatives. Doses enter the first state, and the last one is observed.
SYSTEMS = {
    "oral": (2, lambda x, p: [-p["ka"] * x[0], p["ka"] * x[0] - p["k"] * x[1]]),
    "repeated eigenvalue": (2, lambda x, p: [-p["k"] * x[0], p["k"] * x[0] - p["k"] * x[1]]),
    "two compartments": (
        2,
        lambda x, p: [p["b"] * x[1] - (p["k"] + p["a"]) * x[0], p["a"] * x[0] - p["b"] * x[1]],
    ),
    "three compartments": (
        3,
        lambda x, p: [
            p["b"] * x[1] + p["ka"] * x[2] - (p["k"] + 1.5 * p["a"]) * x[0],
            0.5 * p["a"] * x[0] - p["b"] * x[1],
            p["a"] * x[0] - p["ka"] * x[2],
        ],
    ),
    "complex eigenvalues": (
        3,
        lambda x, p: [
            p["b"] * x[2] - (p["a"] + p["k"]) * x[0],
            p["a"] * x[0] - p["ka"] * x[1],
            p["ka"] * x[1] - (p["b"] + p["k"]) * x[2],
        ],
    ),
    "saturable": (2, lambda x, p: [-p["ka"] * x[0], p["ka"] * x[0] - 60 * p["k"] * x[1] / (p["c"] + x[1])]),
    "turnover": (2, lambda x, p: [-p["k"] * x[0], 9 * p["a"] * p["c"] / (p["c"] + x[0]) - p["b"] * x[1]]),
    "stiff binding": (2, _compute_binding),
}
INPUTS = ("bolus", "data rate", "model duration", "model rate", "transit")
REGIMENS = ("additional doses", "steady state", "reset", "covariate", "occasions")


@dataclass
class RandomCase:
    system: str
    input_type: str
    regimen: str
    has_lag: bool
    closed_form: bool
    dose_times: list[float]
    sample_times: list[float]
    # The time of the reset, or of the change of the covariate or the occasion.
    change_time: float

    @classmethod
    def draw_case(cls, seed):
        """Consecutive seeds cycle through the systems, the inputs and the regimens."""
        rng = np.random.default_rng(seed)
        system, regimen = list(SYSTEMS)[seed % len(SYSTEMS)], REGIMENS[(seed + seed // 5) % 5]
        if (system, regimen) == ("stiff binding", "steady state"):  # Too slow for the explicit reference.
            regimen = "reset"
        dose_times, sample_times = [0, *rng.uniform(1, 20, 2)], sorted(rng.uniform(0, 30, 8))
        flags = (rng.random(2) < (0.6, 0.75)).tolist()
        return cls(system, INPUTS[seed % 5], regimen, *flags, dose_times, sample_times, rng.uniform(5, 15))

    def build_model(self):
        state_count, compute_rates = SYSTEMS[self.system]
        declarations = {name: mo.Positive(start) for name, start in STARTS.items()}
        if self.regimen == "occasions":
            declarations["k"] = mo.LogNormal(STARTS["k"], between={"OCC": 0.2})

        def model(WT, ka, k, a, b, c, lag, f, d, sd):
            dosing = {
                "model duration": {"duration": d},
                "model rate": {"rate": 10 * d},
                "transit": {"transit": 2 + d, "mtt": d},
            }.get(self.input_type, {})
            states = [mo.state(cmt=1, lag=lag if self.has_lag else None, bioavailability=f, **dosing)]
            states += [mo.state(cmt=i + 1, initial=a) for i in range(1, state_count)]
            rates = compute_rates(states, {"ka": ka, "k": k * WT, "a": a, "b": b, "c": c})
            mo.ode(dict(zip(states, rates, strict=True)), closed_form=self.closed_form)
            # A model must use all its parameters.
            return mo.observe.Normal(states[-1], sd=ka + b + c / 20 + lag * d + sd * states[-1])

        model.__defaults__ = tuple(declarations.values())
        return mo.model(model)

    def build_data(self):
        rate = {"data rate": 30, "model duration": -2, "model rate": -1}.get(self.input_type, 0)
        rows = [make_dose(time, CMT=1, RATE=rate) for time in self.dose_times]
        rows[0] |= {"additional doses": {"ADDL": 5, "II": 2}, "steady state": {"SS": 1, "II": INTERVAL}}.get(
            self.regimen, {}
        )
        rows += make_samples(*self.sample_times, DV=10)
        rows.append({"TIME": self.change_time, "EVID": 3 if self.regimen == "reset" else 2})
        for row in rows:
            is_changed = row["TIME"] >= self.change_time
            row |= {"WT": 1 + 0.5 * (is_changed and self.regimen == "covariate"), "OCC": 1 + is_changed}
        return build_dataset(sorted(rows, key=lambda row: row["TIME"]), covariates_between_rows="previous")

    def _list_events(self, p):
        """Return (time, action, argument), and the rate of one infusion."""
        dose_times = list(self.dose_times)
        if self.regimen == "additional doses":
            dose_times += [2 * i for i in range(1, 6)]
        if self.regimen == "steady state":
            dose_times += [-INTERVAL * i for i in range(1, STEADY_STATE_DOSE_COUNT)]
        amount, zero = 100 * p["f"], 0 * p["f"]
        rate = {"data rate": 30, "model duration": amount / p["d"], "model rate": 10 * p["d"]}.get(self.input_type)
        events = [(time + zero, "sample", None) for time in self.sample_times]
        events.append((self.change_time + zero, "change", None))
        for time in dose_times:
            start = time + (p["lag"] if self.has_lag else zero)
            actions = [(start, "start", time)] + ([(start + amount / rate, "end", time)] if rate is not None else [])
            is_cancelled = self.regimen == "reset" and time < self.change_time
            events += [event for event in actions if not (is_cancelled and event[0][0].real > self.change_time)]
        return sorted(events, key=lambda event: event[0][0].real), rate

    def solve_reference(self, inputs):
        """Return the predictions and then the log-likelihood, for each column of the kernel's `inputs`."""
        state_count, compute_rates = SYSTEMS[self.system]
        p = dict(zip(STARTS, np.exp(inputs), strict=False))
        factors = (
            np.exp(inputs[len(STARTS) :]) if self.regimen == "occasions" else (1, 1 + (self.regimen == "covariate") / 2)
        )
        events, rate = self._list_events(p)
        initial = np.array([0 * p["a"], *[p["a"]] * (state_count - 1)])
        x, factor, running, predictions = initial.copy(), factors[0], {}, []
        time = events[0][0] if self.regimen == "steady state" else 0 * p["a"]

        def compute_inflow(time):
            if self.input_type != "transit":
                return len(running) * rate if running else 0
            shape = 3 + p["d"]
            scaled = [
                (time - start + 1e-30) * shape / p["d"]
                for start in list(running.values())[-4 - 6 * (self.regimen != "steady state") :]
            ]
            return (
                100
                * p["f"]
                * shape
                / p["d"]
                * sum(np.exp((shape - 1) * np.log(u) - u - loggamma(shape)) for u in scaled)
            )

        def compute_scaled_rates(fraction, y, time, duration):
            rates = np.array(compute_rates(y.reshape(x.shape), p | {"k": p["k"] * factor}))
            rates[0] += compute_inflow(time + fraction * duration)
            return (rates * duration).ravel()

        for next_time, action, dose in events:
            options = {"args": (time, next_time - time), "rtol": 1e-11, "atol": 1e-12}
            x = solve_ivp(compute_scaled_rates, (0, 1), x.ravel(), "DOP853", **options).y[:, -1].reshape(x.shape)
            time = next_time
            if action == "sample":
                predictions.append(x[-1].copy())
            elif action == "change":
                factor = factors[1]
                if self.regimen == "reset":
                    x, running = initial.copy(), {}
            elif action == "end":
                del running[dose]
            elif self.input_type == "bolus":
                x[0] += 100 * p["f"]
            else:
                running[dose] = time
        mean = np.array(predictions)
        sd = p["ka"] + p["b"] + p["c"] / 20 + p["lag"] * p["d"] + p["sd"] * mean
        return np.array([*mean, (-(((10 - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(axis=0)])
