"""Time and peak memory of cold `monro fit` processes on two cores, as studies and models grow.

Both should grow no faster than the data, and 100,000 subjects should take under a minute and 2 GB.
"""

import json
import os
import tempfile
from pathlib import Path

from peer import MONRO_COMMAND, run_process
from timing import compile_sources, print_table

ORAL = """
def oral(ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), a=mo.Positive(0.1), b=mo.Positive(0.15)):
    conc = mo.pk(ka=ka, cl=cl, v=v)
    return mo.observe.Normal(conc, sd=a + b * conc)
"""
TWENTY_STATES = """
def chain(transit=mo.LogNormal(9), vmax=mo.LogNormal(9), v=mo.LogNormal(19), km=mo.Positive(3), a=mo.Positive(0.2)):
    states = [mo.state(cmt=number) for number in range(1, 21)]
    conc = states[-1] / v
    flows = [0, *(transit * state for state in states[:-1]), vmax * conc / (km + conc)]
    mo.ode({state: flows[i] - flows[i + 1] for i, state in enumerate(states)})
    return mo.observe.Normal(conc, sd=a)
"""
TIMES = "0.5,1.5,3,6,12,24"
CASES = (
    ("1,000 subjects", ORAL, 1000, TIMES, "linear"),
    ("10,000 subjects", ORAL, 10_000, TIMES, "linear"),
    ("100,000 subjects", ORAL, 100_000, TIMES, "60 s, 2,000 MB"),
    ("100 subjects, 1,000 observations each", ORAL, 100, "0.025:25:0.025", ""),
    ("100 subjects, 20-state ODE", TWENTY_STATES, 100, TIMES, ""),
)


def measure_case(name: str, source: str, subject_count: int, times: str, target: str) -> list[object]:
    with tempfile.TemporaryDirectory() as directory:
        model, data = Path(directory, "model.py"), Path(directory, "data.csv")
        model.write_text(f"import monro as mo\n@mo.model{source}", encoding="utf-8")
        design = ("--dose", 150, "--times", times, "--subjects", subject_count)
        run_process(MONRO_COMMAND, "simulate", model, *design, "--seed", 7, "--records", "--out", data)
        # The data are simulated at the model's initial values, so the fit gets other ones.
        result = run_process(MONRO_COMMAND, "fit", model, data, "--start", "v=40", "a=0.5", "--threads", 2, "--json")
    fit = json.loads(result.output)
    seconds = fit["seconds"]
    return [
        name,
        fit["verdict"],
        result.seconds,
        seconds["compile"],
        seconds["estimate"],
        f"{seconds['kernel'] / seconds['estimate']:.0%}",
        1000 * result.seconds / subject_count,
        round(result.megabytes),
        target,
    ]


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    compile_sources()
    header = ["Case", "Verdict", "Process, s", "Compile, s", "Estimation, s", "In kernels", "ms a subject", "Peak MB"]
    print_table([*header, "Target"], (measure_case(*case) for case in CASES))


if __name__ == "__main__":
    main()
