"""Counts of seizures (data: Thall and Vail, 1990)."""

import monro as mo


@mo.model
def epilepsy(
    LBASE,
    TRT,
    LAGE,
    V4,
    intercept=mo.Normal(0, sd=1),
    b_lbase=mo.Real(0),
    b_trt=mo.Real(0),
    b_lage=mo.Real(0),
    b_v4=mo.Real(0),
    b_lbase_trt=mo.Real(0),
):
    effects = b_lbase * LBASE + b_trt * TRT + b_lage * LAGE + b_v4 * V4 + b_lbase_trt * LBASE * TRT
    return mo.observe.Poisson(mo.exp(intercept + effects))
