"""Absorption after a lag, allometric scaling and a combined error (data: O'Reilly and colleagues, 1963 and 1968)."""

import monro as mo


@mo.model
def warfarin_pk(
    WT,
    tlag=mo.LogNormal(0.5, sd=0.707107),
    ka=mo.LogNormal(1, sd=0.707107),
    cl=mo.LogNormal(0.1, sd=0.316228),
    v=mo.LogNormal(8, sd=0.316228),
    beta_cl=mo.Real(0.75),
    beta_v=mo.Real(1),
    a=mo.Positive(0.5),
    b=mo.Positive(0.1),
):
    conc = mo.pk(ka=ka, cl=cl * (WT / 70) ** beta_cl, v=v * (WT / 70) ** beta_v, lag=tlag)
    return mo.observe.Normal(conc, sd=mo.sqrt(a**2 + (b * conc) ** 2))
