"""Logistic growth of orange trees; two parameters have no random effect (data: Draper and Smith, 1998)."""

import monro as mo


@mo.model
def orange(TIME, asym=mo.Normal(200, sd=30), xmid=mo.Real(725), scal=mo.Positive(350), a=mo.Positive(10)):
    return mo.observe.Normal(asym / (1 + mo.exp((xmid - TIME) / scal)), sd=a)
