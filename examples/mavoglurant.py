"""Two compartments, infusions, and a second period after a reset (data: Wendling and colleagues, 2016)."""

import monro as mo


@mo.model
def mavoglurant(
    cl=mo.LogNormal(30, sd=0.547723),
    v=mo.LogNormal(50, sd=0.547723),
    q=mo.LogNormal(30, sd=0.547723),
    vp=mo.LogNormal(100, sd=0.547723),
    b=mo.Positive(0.3),
):
    conc = 1000 * mo.pk(cl=cl, v=v, q=q, vp=vp)  # mg/L to ng/mL
    return mo.observe.Normal(conc, sd=b * conc)
