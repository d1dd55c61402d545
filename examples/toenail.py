"""A binary outcome over time (data: De Backer and colleagues, 1998)."""

import monro as mo


@mo.model
def toenail(TIME, TRT, intercept=mo.Normal(0, sd=1), b_trt=mo.Real(0), b_time=mo.Real(0), b_trt_time=mo.Real(0)):
    return mo.observe.Bernoulli(logit=intercept + b_trt * TRT + (b_time + b_trt_time * TRT) * TIME)
