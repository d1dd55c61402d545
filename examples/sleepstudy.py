"""A linear mixed model: reaction time against days without sleep (data: Belenky and colleagues, 2003)."""

import monro as mo


@mo.model(correlated=[("b0", "b1")])
def sleepstudy(TIME, b0=mo.Normal(200, sd=30), b1=mo.Normal(5, sd=5), a=mo.Positive(30)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)
