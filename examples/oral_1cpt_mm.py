"""Michaelis-Menten elimination, written as ODEs (data: Schoemaker and colleagues, 2016)."""

import monro as mo


@mo.model
def oral_1cpt_mm(
    ka=mo.LogNormal(0.8, sd=0.387298),
    vmax=mo.LogNormal(1100, sd=0.387298),
    km=mo.LogNormal(300, sd=0.387298),
    v=mo.LogNormal(90, sd=0.387298),
    b=mo.Positive(0.3),
):
    gut, body = mo.state(cmt=1), mo.state(cmt=2)
    conc = body / v
    mo.ode({gut: -ka * gut, body: ka * gut - vmax * conc / (km + conc)})
    return mo.observe.Normal(conc, sd=b * conc)
