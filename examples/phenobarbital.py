"""Repeated boluses in newborns, with weight on two correlated parameters (data: Grasela and Donn, 1985)."""

import monro as mo


@mo.model(correlated={("cl", "v"): 0.1})
def phenobarbital(
    WT,
    cl=mo.LogNormal(0.005, sd=0.316228),
    v=mo.LogNormal(1, sd=0.316228),
    beta_cl=mo.Real(0.75),
    beta_v=mo.Real(1),
    b=mo.Positive(0.1),
):
    conc = mo.pk(cl=cl * WT**beta_cl, v=v * WT**beta_v)
    return mo.observe.Normal(conc, sd=b * conc)
