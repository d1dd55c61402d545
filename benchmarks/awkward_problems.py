"""Random awkward problems, each with a well-scaled twin that has the same likelihood up to a known Jacobian."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from awkward_families import DIMENSIONS, FAMILIES, Family

import monro as mo

# The mean and SD of covariates as they are recorded.
UNCENTRED_COVARIATES = {"year": (2022, 2), "pH": (7.4, 0.02), "temperature": (37, 0.4), "weight": (70, 12)}
ZERO_START_COEFFICIENTS = ("beta1", "beta2", "trend", "dose_slope")
LOG_SCALE_INTERCEPTS = ("log_rate", "log_odds")
MAX_LOG_OFFSET = 550  # exp overflows at 709.
MILD_SEVERITY = 3.0


@dataclass(frozen=True)
class Spelling:
    """The map from the twin's data and parameters to the awkward problem's."""

    family: Family
    unit_factors: dict[str, float]  # For "time", "dv", "dose" and "age": the awkward value over the twin's.
    time_origin: float
    covariate_means: np.ndarray
    covariate_loadings: np.ndarray  # (X1, X2) = means + loadings @ the twin's independent standard covariates.

    def convert_records(self, twin_records: pd.DataFrame) -> pd.DataFrame:
        records = twin_records.copy()
        for column, unit in {"TIME": "time", "DV": "dv", "AMT": "dose", "LEVEL": "dose", "AGE": "age"}.items():
            if column in records:
                records[column] = records[column] * self.unit_factors[unit]
        records["TIME"] += self.time_origin
        records[["X1", "X2"]] = self.covariate_means + records[["X1", "X2"]].to_numpy() @ self.covariate_loadings.T
        return records

    def compute_deviance_shift(self, twin_records: pd.DataFrame) -> float:
        """Return the awkward problem's -2LL minus the twin's, at corresponding parameter values."""
        if self.family.design == "events":
            return 2 * (twin_records["DV"] == 1).sum() * math.log(self.unit_factors["time"])
        return 2 * twin_records["DV"].count() * math.log(self.unit_factors["dv"])

    def convert_units(self, twin_values: dict[str, float], ignored_unit: str | None = None) -> dict[str, float]:
        factors = self.unit_factors | {ignored_unit: 1.0}
        scales = {
            name: factors["time"] ** time * factors["dv"] ** dv * factors["dose"] ** dose
            for name, (time, dv, dose) in DIMENSIONS.items()
        }
        scales |= {f"sd({name})": scales[name] for name in ("intercept", "slope", "midpoint")}
        scales |= dict.fromkeys(("beta1", "beta2", "step"), factors["dv"] if "intercept" in twin_values else 1.0)
        scales["cut"] = factors["age"]
        values = {label: value * scales.get(label, 1.0) for label, value in twin_values.items()}
        if "midpoint" in values:
            values["midpoint"] += self.time_origin
        return values

    def convert_values(self, twin_values: dict[str, float]) -> dict[str, float]:
        """Return the parameter values that give the awkward problem the distribution that `twin_values` give."""
        values, target = self.convert_units(twin_values), self.family.covariate_target
        coefficients = np.linalg.solve(self.covariate_loadings.T, [values["beta1"], values["beta2"]])
        values["beta1"], values["beta2"] = coefficients.tolist()
        offset = float(coefficients @ self.covariate_means)
        if has_additive_effect(self.family):
            values[target] -= offset + self.time_origin * values.get("slope", values.get("trend", 0.0))
        else:
            values[target] *= float(np.exp(-offset))
        if self.time_origin and self.family.correlated:
            label, intercept_sd = "corr(intercept,slope)", values["sd(intercept)"]
            shared_sd = values[label] * intercept_sd - self.time_origin * values["sd(slope)"]
            values["sd(intercept)"] = math.sqrt(shared_sd**2 + (1 - values[label] ** 2) * intercept_sd**2)
            values[label] = shared_sd / values["sd(intercept)"]
        return values


@dataclass(frozen=True)
class Problem:
    """`model` starts at the awkward starting values, and `twin_model` at the true ones."""

    family_name: str
    features: list[str]
    model: mo.Model
    records: pd.DataFrame
    twin_model: mo.Model
    twin_records: pd.DataFrame
    spelling: Spelling


def has_additive_effect(family: Family) -> bool:
    return family.covariate_target in ("intercept", *LOG_SCALE_INTERCEPTS)


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_design(rng: np.random.Generator, family: Family, features: list[str]) -> pd.DataFrame:
    subject_count, is_sparse = int(rng.integers(20, 41 if family.is_ode else 81)), rng.random() < 0.25
    features += [f"{subject_count} subjects", *["sparse"] * is_sparse]
    sample_count, rows = int(rng.integers(2, 4)) if is_sparse else len(family.points), []
    for subject in range(1, subject_count + 1):
        covariates = {"ID": subject, "X1": rng.normal(), "X2": rng.normal(), "AGE": 2.0 * rng.integers(12, 41)}
        points = [float(rng.choice(window)) for window in np.array_split(family.points, sample_count)]
        if family.design == "events":
            subject_rows = [{"TIME": rng.choice(family.points) / (3 if is_sparse else 1), "DV": 0.0}]
        elif family.design == "doses":
            subject_rows = [{"TIME": float(visit), "LEVEL": dose} for visit, dose in enumerate(points)]
        elif family.design == "dosed":
            dose_row = {"TIME": 0.0, "AMT": rng.choice([50.0, 100.0, 200.0])}
            subject_rows = [dose_row, *({"TIME": time, "AMT": 0.0} for time in points)]
        else:
            subject_rows = [{"TIME": time} for time in points]
        rows += [covariates | row for row in subject_rows]
    return pd.DataFrame(rows)


def draw_true_values(rng: np.random.Generator, family: Family) -> dict[str, float]:
    return {
        label: rng.uniform(-0.6, 0.6) if label.startswith("corr(") else value * draw_log_uniform(rng, 0.7, 1 / 0.7)
        for label, value in family.model.starts.items()
    }


def draw_covariates(
    rng: np.random.Generator, family: Family, subject_count: int, features: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the twin's coefficients (0 for an unused covariate), and the awkward covariates' means and loadings."""
    covariate_count = rng.choice(3, p=[0.35, 0.35, 0.3])
    correlation = 0.0
    if covariate_count == 2 and rng.random() < 0.65:
        correlation = 1 - draw_log_uniform(rng, 0.001, 0.1)
        features.append(f"collinear {correlation:.3f}")
    independent_sd = math.sqrt(1 - correlation**2)
    cholesky_factor = np.array([[1, 0], [correlation, independent_sd]])
    coefficients, means, sds = np.zeros(2), np.zeros(2), np.ones(2)
    for index in range(covariate_count):
        coefficients[index] = rng.choice([-1, 1]) * rng.uniform(0.05, 0.25) * family.effect_scale
        if rng.random() < 0.7:
            # A multiplied parameter must absorb exp(estimate * mean) in doubles, up to 3 SEs from the truth.
            max_estimate = abs(coefficients[index]) + 3 * family.subject_error / subject_count**0.5 / independent_sd
            max_ratio = math.inf if has_additive_effect(family) else MAX_LOG_OFFSET / covariate_count / max_estimate
            names = [name for name, (mean, sd) in UNCENTRED_COVARIATES.items() if mean / sd < max_ratio]
            weights = np.array([3 if name in ("year", "pH") else 1 for name in names])
            name = rng.choice(names, p=weights / weights.sum())
            means[index], sds[index] = UNCENTRED_COVARIATES[name]
            features.append(f"X{index + 1} {name}")
        if rng.random() < 0.3:
            factor = rng.choice([1e-3, 1e3, 1e6])
            means[index], sds[index] = means[index] * factor, sds[index] * factor
            features.append(f"X{index + 1} x{factor:g}")
    return cholesky_factor.T @ coefficients, means, sds[:, None] * cholesky_factor


def draw_units(
    rng: np.random.Generator, family: Family, has_cut_off: bool, features: list[str]
) -> tuple[dict[str, float], float]:
    """Return the unit factors and the time origin."""
    choices = {
        "time": family.time_factors,
        "dv": (1e-6, 1e-3, 1e3, 1e6) if family.is_continuous else (),
        "dose": (1e-3, 1e3, 1e6) if family.design in ("dosed", "doses") else (),
        "age": (12, 365.25) if has_cut_off else (),
    }
    factors = {
        unit: float(rng.choice(options)) if options and rng.random() < 0.35 else 1.0
        for unit, options in choices.items()
    }
    features += [f"{unit} x{factor:g}" for unit, factor in factors.items() if factor != 1]
    if not family.allows_calendar_time or rng.random() >= 0.35:
        return factors, 0.0
    features.append("calendar time")
    # Calendar years, or months or days since 1970.
    return factors, 2015.0 if factors["time"] == 1 else 45 * factors["time"]


def draw_starts(
    rng: np.random.Generator, twin_model: mo.Model, fixed_labels: set[str], spelling: Spelling, features: list[str]
) -> dict[str, float]:
    truth = twin_model.starts
    severity, old_unit = draw_log_uniform(rng, 1, 100), None
    changed_units = [unit for unit, factor in spelling.unit_factors.items() if factor != 1]
    if changed_units and rng.random() < 0.25:
        # Starts from an earlier analysis, which are good except for one unit.
        severity, old_unit = min(severity, MILD_SEVERITY), str(rng.choice(changed_units))
        features.append(f"starts in the old {old_unit} unit")
    features.append(f"severity {severity:.1f}")
    starts = {}
    for label, value in truth.items():
        # Users know the order of magnitude of an exponent, a step and an SD on the log or logit scale.
        is_relative_sd = label.startswith("sd(") and label not in ("sd(intercept)", "sd(slope)", "sd(midpoint)")
        limit = min(severity, MILD_SEVERITY) if is_relative_sd or label in ("hill", "shape", "step") else severity
        factor = draw_log_uniform(rng, 1 / limit, limit)
        if label in ZERO_START_COEFFICIENTS or label.startswith("corr("):
            starts[label] = 0.0
        elif label == "cut":
            starts[label] = rng.uniform(30, 75)
        else:
            starts[label] = value + math.log(factor) if label in LOG_SCALE_INTERCEPTS else value * factor
    if {"a", "b"} <= truth.keys() - fixed_labels and rng.random() < 0.35:
        starts["a"] = truth["a"] * draw_log_uniform(rng, 1e-5, 1e-2)
        features.append("small additive start")
    return {
        label: value for label, value in spelling.convert_units(starts, old_unit).items() if label not in fixed_labels
    }


def draw_problem(seed: int) -> Problem:
    rng, features = np.random.default_rng(seed), []
    weights = np.array([0.4 if family.is_ode else 1 for family in FAMILIES.values()])
    family_name = str(rng.choice(list(FAMILIES), p=weights / weights.sum()))
    family = FAMILIES[family_name]
    design, truth = draw_design(rng, family, features), draw_true_values(rng, family)

    coefficients, means, loadings = draw_covariates(rng, family, design["ID"].nunique(), features)
    truth["beta1"], truth["beta2"] = coefficients.tolist()
    fixed_values = {label: 0.0 for label in ("beta1", "beta2") if truth[label] == 0}
    if has_cut_off := not family.is_ode and rng.random() < 0.1:
        truth["step"] = rng.choice([-1, 1]) * rng.uniform(0.4, 0.8) * family.effect_scale
        truth["cut"] = 2.0 * rng.integers(18, 34) + 1
        features.append("cut-off")
    else:
        fixed_values |= {"step": 0.0, "cut": 50.0}
    alternative_name = str(rng.choice(family.alternatives)) if family.alternatives and rng.random() < 0.2 else None
    if {"a", "b"} <= truth.keys() and rng.random() < 0.45:
        # A proportional error needs predictions above 0, which a lag does not give.
        is_additive = "oral_lag" in (family_name, alternative_name) or rng.random() < 0.5
        fixed_values["b" if is_additive else "a"] = 0.0
        truth["a"] *= 3
        features.append("additive error" if is_additive else "proportional error")
    truth |= fixed_values
    twin_model = generating_model = family.model.fixing(fixed_values).starting_at(truth)

    if alternative_name:
        alternative = FAMILIES[alternative_name]
        values = {label: truth.get(label, value) for label, value in draw_true_values(rng, alternative).items()}
        if alternative_name == "two_compartment_iv":  # Its log-normal error has no additive part to replace b.
            values["b"] = values["b"] or alternative.model.starts["b"]
        generating_model = alternative.model.fixing(values)
        features.append(f"data from {alternative_name}")
    twin_records = mo.simulate(generating_model, design, seed=seed, threads=1).records()

    spelling = Spelling(family, *draw_units(rng, family, has_cut_off, features), means, loadings)
    model = twin_model.starting_at(draw_starts(rng, twin_model, set(fixed_values), spelling, features))
    records = spelling.convert_records(twin_records)
    return Problem(family_name, features, model, records, twin_model, twin_records, spelling)
