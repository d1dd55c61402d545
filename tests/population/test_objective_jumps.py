"""FOCEI jumps where a subject's lag time crosses a sample time, so it has local minima that are close together."""

from pathlib import Path

import monro as mo


@mo.model
def oral_lag(
    lag=mo.LogNormal(463.0843, 0.543335),
    ka=mo.LogNormal(1.780529e-4, 0.1987665),
    cl=mo.LogNormal(2.366239e-3, 0.6783694),
    v=mo.LogNormal(15.11286, 0.4347053),
    a=mo.Positive(1.187904e-6),
    b=mo.Positive(0.1541125),
):
    conc = mo.pk(ka=ka, cl=cl, v=v, lag=lag)
    return mo.observe.Normal(conc, sd=a + b * conc)


def test_minimum_next_to_a_lower_point_beyond_a_jump_has_not_arrived():
    # Seed 167 of benchmarks/awkward.py. Its starts lead to a smooth local minimum, 10 above the value at `lower`.
    data = mo.read(Path(__file__).parent / "stored" / "oral-lag.csv")
    options = {"method": "focei", "check_exact": False, "threads": 1}
    lower = {"lag": 1096, "ka": 3.178e-4, "cl": 1.166e-3, "v": 29.5, "a": 0.0472, "b": 0.0881}
    lower |= {"sd(lag)": 0.193, "sd(ka)": 0.351, "sd(cl)": 0.253, "sd(v)": 0.338}
    reference = mo.evaluate(oral_lag, data, at=lower, **options).minus_2_log_likelihood
    fit = mo.fit(oral_lag, data, seed=167, progress=False, **options)
    assert not fit.arrived or fit.minus_2_log_likelihood < reference + 2, fit


def test_start_whose_residual_sd_is_still_falling_is_not_replaced_by_its_mirror_image():
    # Seed 12476 of benchmarks/awkward.py. Jumps end the first Fisher scoring early, as if `a` were diverging.
    data = mo.read(Path(__file__).parent / "stored" / "oral-lag-slow-descent.csv")
    start = {"lag": 0.95066, "ka": 1.05744, "cl": 13.91, "v": 26.4531, "a": 0.0232366, "b": 0.161065}
    start |= {"sd(lag)": 0.10589, "sd(ka)": 0.150562, "sd(cl)": 0.344784, "sd(v)": 0.954246}
    fit = mo.fit(oral_lag, data, start=start, method="laplace", check_exact=False, threads=1, progress=False)
    assert fit.values["ka"] > fit.values["cl"] / fit.values["v"], fit
