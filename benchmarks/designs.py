"""The simulated designs of the robustness study: true models, with their doses and sampling times."""

from dataclasses import dataclass

import numpy as np

import monro as mo


@dataclass(frozen=True)
class StudyDesign:
    model: mo.Model
    subject_count: int
    times: tuple[float, ...]
    dose_times: tuple[float, ...] = (0.0,)
    sample_count: int | None = None  # Per subject: one from each of this many consecutive windows of `times`.
    amounts: tuple[float, ...] = (100.0,)  # Assigned to subjects cyclically.

    def build_records(self, seed: int) -> dict[str, np.ndarray]:
        rng, rows = np.random.default_rng(seed), []
        for subject in range(self.subject_count):
            time_windows = np.array_split(self.times, self.sample_count or len(self.times))
            amount = self.amounts[subject % len(self.amounts)]
            doses = [(time, amount) for time in self.dose_times]
            events = sorted(doses + [(rng.choice(window), 0.0) for window in time_windows])
            rows += [(subject + 1, time, dose_amount, amount) for time, dose_amount in events]
        return dict(zip(("ID", "TIME", "AMT", "LEVEL"), np.array(rows).T, strict=True))


def build_oral_model(sd: float) -> mo.Model:
    @mo.model
    def oral(
        ka=mo.LogNormal(1, sd), v=mo.LogNormal(8, sd), cl=mo.LogNormal(1, sd), a=mo.Positive(0.2), b=mo.Positive(0.1)
    ):
        conc = mo.pk(ka=ka, cl=cl, v=v)
        return mo.observe.Normal(conc, sd=a + b * conc)

    return oral


@mo.model
def two_compartments(
    lag=mo.LogNormal(0.5, 0.3),
    ka=mo.LogNormal(1.2, 0.3),
    cl=mo.LogNormal(3, 0.3),
    v=mo.LogNormal(15, 0.3),
    q=mo.LogNormal(5, 0.3),
    vp=mo.LogNormal(40, 0.3),
    a=mo.Positive(0.05),
    b=mo.Positive(0.1),
):
    conc = mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp, lag=lag)
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def three_compartments(
    cl=mo.LogNormal(5, 0.3),
    v=mo.LogNormal(10, 0.3),
    q=mo.LogNormal(15, 0.3),
    vp=mo.LogNormal(20, 0.3),
    q2=mo.LogNormal(3, 0.3),
    vp2=mo.LogNormal(60, 0.3),
    b=mo.Positive(0.12),
):
    conc = mo.pk(cl=cl, v=v, q=q, vp=vp, q2=q2, vp2=vp2)
    return mo.observe.Normal(conc, sd=b * conc)


@mo.model
def zero_order(
    lag=mo.LogNormal(0.8, 0.3),
    duration=mo.LogNormal(2.5, 0.3),
    v=mo.LogNormal(10, 0.3),
    cl=mo.LogNormal(1, 0.3),
    a=mo.Positive(0.2),
    b=mo.Positive(0.1),
):
    conc = mo.pk(cl=cl, v=v, lag=lag, zero_order=duration)
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def mixed_elimination(
    v=mo.LogNormal(5, 0.3),
    cl=mo.LogNormal(0.2, 0.3),
    vmax=mo.LogNormal(3, 0.3),
    km=mo.LogNormal(2, 0.3),
    a=mo.Positive(0.1),
    b=mo.Positive(0.1),
):
    body = mo.state(cmt=1)
    conc = body / v
    mo.ode({body: -cl * conc - vmax * conc / (km + conc)})
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def tumour(
    TIME,
    LEVEL,
    size0=mo.LogNormal(60, 0.4),
    growth=mo.LogNormal(0.015, 0.4),
    kill=mo.LogNormal(0.06, 0.4),
    resistance=mo.LogNormal(0.05, 0.4),
    a=mo.Positive(2),
    b=mo.Positive(0.08),
):
    """Growth inhibition with a drug effect that decays, in the form of Claret and colleagues (2009)."""
    size = mo.state(initial=size0)
    mo.ode({size: (growth - kill * LEVEL / 100 * mo.exp(-resistance * TIME)) * size})
    return mo.observe.Normal(size, sd=a + b * size)


_RICH_TIMES = (0.5, 1, 2, 4, 8, 12, 24)
_SPARSE_TIMES = (0.25, 0.5, 1, 2, 4, 6, 10, 16, 24)

STUDY_DESIGNS = {
    "one compartment, rich": StudyDesign(build_oral_model(0.3), 50, _RICH_TIMES),
    "one compartment, sparse": StudyDesign(build_oral_model(0.3), 100, _SPARSE_TIMES, sample_count=3),
    "80% variability": StudyDesign(build_oral_model(0.8), 20, _SPARSE_TIMES, sample_count=3),
    "two compartments, lag": StudyDesign(
        two_compartments, 60, (0.5, 1, 2, 4, 8, 23.5, 47.5, 49, 52, 72, 96), (0, 24, 48)
    ),
    "three compartments": StudyDesign(
        three_compartments, 60, (0.05, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 8, 12, 24, 36, 48, 72)
    ),
    "zero order, lag": StudyDesign(zero_order, 100, (0.5, 1, 1.5, 2.5, 3.5, 5, 8, 14, 24), sample_count=3),
    "linear and saturable": StudyDesign(
        mixed_elimination, 50, (0.5, 2, 5, 9, 14, 20, 28, 36, 48, 60), amounts=(30, 100, 300)
    ),
    "tumour growth": StudyDesign(tumour, 40, tuple(range(0, 73, 6)), dose_times=(), amounts=(0, 50, 100, 200)),
}
