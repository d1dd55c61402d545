"""Target-mediated disposition with quasi-steady-state binding (data: Rodriguez-Vera and colleagues, 2015).

Eight structural parameters from twelve subjects: several are barely identified. DV is already log-transformed.
"""

import monro as mo


@mo.model
def nimotuzumab(
    cl=mo.LogNormal(0.001, sd=1.414214),
    v=mo.LogNormal(1.45, sd=1.414214),
    q=mo.Positive(0.004),
    vp=mo.Positive(44),
    kss=mo.LogNormal(12, sd=1.414214),
    kint=mo.Positive(0.3),
    ksyn=mo.Positive(1),
    kdeg=mo.Positive(7),
    a=mo.Positive(10),
):
    central, peripheral, target = mo.state(cmt=1), mo.state(cmt=2), mo.state(initial=ksyn / kdeg)
    excess = central / v - target - kss
    free = (excess + mo.sqrt(excess**2 + 4 * kss * central / v)) / 2
    bound = target * free / (kss + free)
    mo.ode(
        {
            central: -(cl + q) * free + q * peripheral / vp - kint * v * bound,
            peripheral: q * free - q * peripheral / vp,
            target: ksyn - kdeg * target - (kint - kdeg) * bound,
        }
    )
    return mo.observe.Normal(mo.log(free), sd=a)
