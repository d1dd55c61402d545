"""The model behind Baron and Fidler's dosing scenarios, integrated numerically."""

import monro as mo


@mo.model
def nmtest_ode(LAGT, BIOAV, RAT2, DUR2, ka=1.5, cl=1.1, v=20):
    gut = mo.state(cmt=1)
    body = mo.state(cmt=2, lag=LAGT, bioavailability=BIOAV, rate=RAT2, duration=DUR2)
    # Without closed_form=False, these linear equations would be solved exactly.
    mo.ode({gut: -ka * gut, body: ka * gut - cl / v * body}, closed_form=False)
    return 1000 * body / v
