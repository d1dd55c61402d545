"""One compartment with first-order absorption.

The data are Robert Upton's study, published by Boeckmann, Sheiner and Beal (1994): mg, L and hours.
"""

import monro as mo


@mo.model
def theophylline(
    # Starting values: the typical value, and the SD of its logarithm between subjects.
    ka=mo.LogNormal(1.5, sd=0.774597),
    cl=mo.LogNormal(2.7, sd=0.547723),
    v=mo.LogNormal(31, sd=0.316228),
    a=mo.Positive(0.7),  # The residual SD, which is the same for all subjects.
):
    return mo.observe.Normal(mo.pk(ka=ka, cl=cl, v=v), sd=a)
