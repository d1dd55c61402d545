"""Weibull times to infection with a shared frailty, two intervals per patient (data: McGilchrist and Aisbett, 1991)."""

import monro as mo


@mo.model
def kidney(
    TIME,
    FEMALE,
    AGE,
    scale=mo.Positive(100),
    shape=mo.Positive(1),
    b_female=mo.Real(0),
    b_age=mo.Real(0),
    frailty=mo.Normal(0, sd=0.7, fixed=True),
):
    risk = mo.exp(b_female * FEMALE + b_age * (AGE - 45) + frailty)
    return mo.observe.Event(cumulative=(TIME / scale) ** shape * risk, gap_times=True)
