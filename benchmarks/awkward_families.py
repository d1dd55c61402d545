"""The model families of the study of awkward problems, with typical values and designs in ordinary units.

Each family is one expression graph, so it is compiled once. A problem fixes the parameters that it does not use.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import monro as mo

# Exponents of the (time, DV, dose) units in each parameter's unit. Other parameters are dimensionless.
DIMENSIONS = {
    **dict.fromkeys(("ka", "k", "kout", "trend", "hazard"), (-1, 0, 0)),
    **dict.fromkeys(("lag", "midpoint", "time_scale"), (1, 0, 0)),
    **dict.fromkeys(("a", "km", "baseline", "amplitude", "asymptote", "intercept"), (0, 1, 0)),
    **dict.fromkeys(("cl", "q"), (-1, -1, 1)),
    **dict.fromkeys(("v", "vp"), (0, -1, 1)),
    **dict.fromkeys(("ed50", "id50"), (0, 0, 1)),
    "vmax": (-1, 0, 1),
    "slope": (-1, 1, 0),
    "dose_slope": (0, 0, -1),
}
HOUR_FACTORS, DAY_FACTORS, YEAR_FACTORS = (60, 3600, 1 / 24), (24, 1440, 1 / 7, 1 / 365.25), (12, 365.25)


def compute_covariate_effect(X1, X2, AGE, beta1=mo.Real(0), beta2=mo.Real(0), step=mo.Real(0), cut=mo.Positive(50)):
    return beta1 * X1 + beta2 * X2 + mo.where(cut < AGE, step, 0)


@dataclass(frozen=True)
class Family:
    """A model function, whose first argument is the covariate effect, and its design."""

    function: Callable
    covariate_target: str  # The parameter that absorbs a constant added to the covariate effect.
    points: tuple[float, ...]  # The sampling times, doses or follow-up times.
    design: str = "times"  # Or "dosed" (times after a dose), "doses" (in the column LEVEL) or "events".
    time_factors: tuple[float, ...] = HOUR_FACTORS
    is_continuous: bool = True
    effect_scale: float = 1.0  # Multiplies the true covariate coefficients.
    subject_error: float = 0.35  # About the SE of one subject's covariate effect.
    allows_calendar_time: bool = False  # Whether shifting TIME is a reparametrisation.
    is_ode: bool = False
    correlated: tuple[tuple[str, str], ...] = ()
    alternatives: tuple[str, ...] = ()  # The families that generate the data of a misspecified problem.

    @cached_property
    def model(self) -> mo.Model:
        effect_arguments = inspect.signature(compute_covariate_effect).parameters
        _, *family_arguments = inspect.signature(self.function).parameters.values()
        arguments = [*family_arguments, *effect_arguments.values()]
        signature = inspect.Signature(sorted(arguments, key=lambda argument: argument.default is not argument.empty))

        def trace_model(*values, **named_values):
            symbols = signature.bind(*values, **named_values).arguments
            effect = compute_covariate_effect(*(symbols.pop(name) for name in effect_arguments))
            return self.function(effect, **symbols)

        trace_model.__signature__, trace_model.__name__ = signature, self.function.__name__
        return mo.model(correlated=list(self.correlated))(trace_model)


def observe_combined(prediction, a, b):
    return mo.observe.Normal(prediction, sd=a + b * prediction)


KA, CL, V = mo.LogNormal(1.2, 0.4), mo.LogNormal(3, 0.3), mo.LogNormal(25, 0.25)
Q, VP = mo.Positive(8), mo.LogNormal(50, 0.3)
PK_A, B = mo.Positive(0.05), mo.Positive(0.12)
BASELINE, AMPLITUDE, PD_A = mo.LogNormal(20, 0.2), mo.LogNormal(50, 0.25), mo.Positive(2)
ASYMPTOTE, MIDPOINT = mo.LogNormal(100, 0.2), mo.Normal(4, 0.6)
INTERCEPT, SLOPE = mo.Normal(50, 8), mo.Normal(3, 1.2)
LOG_RATE, TREND = mo.Normal(1.5, 0.5), mo.Real(-0.12)


def bolus(effect, cl=CL, v=V, a=PK_A, b=B):
    return observe_combined(mo.pk(cl=cl * mo.exp(effect), v=v), a, b)


def oral(effect, ka=KA, cl=CL, v=V, a=PK_A, b=B):
    return observe_combined(mo.pk(ka=ka, cl=cl * mo.exp(effect), v=v), a, b)


def oral_lag(effect, lag=mo.LogNormal(0.4, 0.25), ka=KA, cl=CL, v=V, a=PK_A, b=B):
    return observe_combined(mo.pk(ka=ka, cl=cl * mo.exp(effect), v=v, lag=lag), a, b)


def two_compartment_iv(effect, cl=CL, v=V, q=Q, vp=VP, b=B):
    return mo.observe.LogNormal(mo.pk(cl=cl * mo.exp(effect), v=v, q=q, vp=vp), sd=b)


def two_compartment_oral(effect, ka=KA, cl=CL, v=V, q=Q, vp=mo.Positive(50), a=PK_A, b=B):
    return observe_combined(mo.pk(ka=ka, cl=cl * mo.exp(effect), v=v, q=q, vp=vp), a, b)


def saturable(effect, vmax=mo.LogNormal(10, 0.3), km=mo.Positive(2), v=V, a=PK_A, b=B):
    amount = mo.state(cmt=1)
    conc = amount / v
    mo.ode({amount: -vmax * mo.exp(effect) * conc / (km + conc)})
    return observe_combined(conc, a, b)


def emax(effect, LEVEL, baseline=BASELINE, amplitude=AMPLITUDE, ed50=mo.LogNormal(25, 0.4), a=PD_A, b=B):
    return observe_combined(baseline * mo.exp(effect) + amplitude * LEVEL / (ed50 + LEVEL), a, b)


def sigmoid_emax(
    effect, LEVEL, baseline=BASELINE, amplitude=AMPLITUDE, ed50=mo.LogNormal(25, 0.4), hill=mo.Positive(2), a=PD_A, b=B
):
    return observe_combined(baseline * mo.exp(effect) + amplitude * LEVEL**hill / (ed50**hill + LEVEL**hill), a, b)


def decline(effect, TIME, baseline=BASELINE, amplitude=AMPLITUDE, k=mo.Positive(0.3), a=PD_A, b=B):
    return observe_combined(baseline * mo.exp(effect) + amplitude * mo.exp(-k * TIME), a, b)


def turnover(
    effect,
    baseline=mo.LogNormal(100, 0.2),
    kout=mo.LogNormal(0.3, 0.3),
    id50=mo.Positive(30),
    k=mo.Positive(0.15),
    a=PD_A,
    b=B,
):
    initial_response = baseline * mo.exp(effect)
    amount, response = mo.state(cmt=1), mo.state(initial=initial_response)
    mo.ode({amount: -k * amount, response: kout * (initial_response * id50 / (id50 + amount) - response)})
    return observe_combined(response, a, b)


def logistic(effect, TIME, asymptote=ASYMPTOTE, midpoint=MIDPOINT, time_scale=mo.Positive(1.5), a=PD_A, b=B):
    return observe_combined(asymptote * mo.exp(effect) / (1 + mo.exp((midpoint - TIME) / time_scale)), a, b)


def gompertz(effect, TIME, asymptote=ASYMPTOTE, midpoint=MIDPOINT, time_scale=mo.Positive(2.5), a=PD_A, b=B):
    return observe_combined(asymptote * mo.exp(effect - mo.exp((midpoint - TIME) / time_scale)), a, b)


def random_intercept(effect, TIME, intercept=INTERCEPT, slope=mo.Real(3), a=mo.Positive(3)):
    return mo.observe.Normal(intercept + slope * TIME + effect, sd=a)


def random_slope(effect, TIME, intercept=INTERCEPT, slope=SLOPE, a=mo.Positive(3)):
    return mo.observe.Normal(intercept + slope * TIME + effect, sd=a)


def poisson(effect, TIME, log_rate=LOG_RATE, trend=TREND):
    return mo.observe.Poisson(mo.exp(log_rate + trend * TIME + effect))


def negative_binomial(effect, TIME, log_rate=LOG_RATE, trend=TREND, dispersion=mo.Positive(0.3)):
    return mo.observe.NegativeBinomial(mo.exp(log_rate + trend * TIME + effect), dispersion=dispersion)


def bernoulli(effect, LEVEL, log_odds=mo.Normal(-1, 1), dose_slope=mo.Real(0.02)):
    return mo.observe.Bernoulli(logit=log_odds + dose_slope * LEVEL + effect)


def exponential_events(effect, TIME, hazard=mo.LogNormal(0.01, 0.5)):
    return mo.observe.Event(cumulative=hazard * mo.exp(effect) * TIME, repeated=True)


def weibull_events(effect, TIME, time_scale=mo.LogNormal(130, 0.35), shape=mo.Positive(1.5)):
    return mo.observe.Event(cumulative=(TIME / (time_scale * mo.exp(effect))) ** shape, repeated=True)


PK_TIMES, LONG_PK_TIMES = (0.25, 0.5, 1, 2, 4, 8, 12, 24), (0.25, 0.5, 1, 2, 4, 6, 10, 16, 24, 48)
DOSE_RESPONSE = {"points": (0, 5, 10, 20, 40, 80, 160, 320), "design": "doses", "time_factors": ()}
GROWTH = {"points": (1, 2, 3, 4, 5, 7, 9, 12), "time_factors": YEAR_FACTORS, "allows_calendar_time": True}
ANNUAL = {"points": (0, 1, 2, 3, 4, 5), "time_factors": YEAR_FACTORS}
LINEAR = {**ANNUAL, "covariate_target": "intercept", "effect_scale": 25.0}
COUNTS = {**ANNUAL, "is_continuous": False, "effect_scale": 1.5, "allows_calendar_time": True}
EVENTS = {"points": (180, 270, 365), "design": "events", "time_factors": DAY_FACTORS, "is_continuous": False}

FAMILIES = {
    "bolus": Family(bolus, "cl", PK_TIMES, "dosed", alternatives=("two_compartment_iv", "saturable")),
    "oral": Family(oral, "cl", PK_TIMES, "dosed", alternatives=("two_compartment_oral", "oral_lag")),
    "oral_lag": Family(oral_lag, "cl", PK_TIMES, "dosed", alternatives=("oral",)),
    "two_compartment_iv": Family(two_compartment_iv, "cl", LONG_PK_TIMES, "dosed"),
    "two_compartment_oral": Family(two_compartment_oral, "cl", LONG_PK_TIMES, "dosed", alternatives=("oral",)),
    "saturable": Family(saturable, "vmax", PK_TIMES, "dosed", is_ode=True, alternatives=("bolus",)),
    "emax": Family(emax, "baseline", **DOSE_RESPONSE, alternatives=("sigmoid_emax",)),
    "sigmoid_emax": Family(sigmoid_emax, "baseline", **DOSE_RESPONSE, alternatives=("emax",)),
    "decline": Family(decline, "baseline", (0, 1, 2, 4, 6, 8, 12, 16), time_factors=DAY_FACTORS),
    "turnover": Family(turnover, "baseline", (0.5, 2, 4, 8, 12, 18, 24, 48), "dosed", is_ode=True),
    "logistic": Family(logistic, "asymptote", **GROWTH, alternatives=("gompertz",)),
    "gompertz": Family(gompertz, "asymptote", **GROWTH, alternatives=("logistic",)),
    "random_intercept": Family(random_intercept, **LINEAR, allows_calendar_time=True, alternatives=("random_slope",)),
    "random_slope": Family(random_slope, **LINEAR, alternatives=("random_intercept", "correlated_slope")),
    "correlated_slope": Family(
        random_slope,
        **LINEAR,
        allows_calendar_time=True,
        correlated=(("intercept", "slope"),),
        alternatives=("random_intercept",),
    ),
    "poisson": Family(poisson, "log_rate", **COUNTS, alternatives=("negative_binomial",)),
    "negative_binomial": Family(negative_binomial, "log_rate", **COUNTS, alternatives=("poisson",)),
    "bernoulli": Family(
        bernoulli, "log_odds", (0, 10, 20, 40, 60, 80, 100, 150), "doses", (), is_continuous=False, effect_scale=3.0
    ),
    "exponential_events": Family(
        exponential_events, "hazard", **EVENTS, subject_error=1.0, alternatives=("weibull_events",)
    ),
    "weibull_events": Family(
        weibull_events, "time_scale", **EVENTS, subject_error=0.8, alternatives=("exponential_events",)
    ),
}
