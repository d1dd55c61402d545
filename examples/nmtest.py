"""The model behind Baron and Fidler's dosing scenarios, in closed form. Columns set the central compartment's doses."""

import monro as mo


@mo.model
def nmtest(LAGT, BIOAV, RAT2, DUR2, ka=1.5, cl=1.1, v=20):
    conc = mo.pk(
        ka=ka,
        cl=cl,
        v=v,
        lag={"central": LAGT},
        bioavailability={"central": BIOAV},
        rate={"central": RAT2},
        duration={"central": DUR2},
    )
    return 1000 * conc
