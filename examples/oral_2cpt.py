"""Two compartments with first-order absorption and steady-state doses (data: Schoemaker and colleagues, 2016)."""

import monro as mo


@mo.model
def oral_2cpt(
    ka=mo.LogNormal(0.8, sd=0.387298),
    cl=mo.LogNormal(5, sd=0.387298),
    v=mo.LogNormal(90, sd=0.387298),
    q=mo.LogNormal(5, sd=0.387298),
    vp=mo.LogNormal(60, sd=0.387298),
    b=mo.Positive(0.3),
):
    conc = mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp)
    return mo.observe.Normal(conc, sd=b * conc)
