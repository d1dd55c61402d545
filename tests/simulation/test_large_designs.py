"""Designs whose subjects share SIMD lanes, against the same designs with one subject per kernel call."""

import pickle
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import monro as mo
from monro.compiler import WorkerPool
from monro.population.simulation import packing
from monro.population.simulation.design import create_design
from monro.population.simulation.generators import create_generator, create_generators
from monro.population.simulation.parallel import map_blocks

COUNT, TIMES = 400, [0.5, 2, 12, 20]
WEIGHTS = np.random.default_rng(0).uniform(10, 120, COUNT)
SEXES = np.tile(["f", "m"], COUNT // 2)


@mo.model
def covariates(WT, SEX=mo.Categorical("f", "m"), cl=mo.LogNormal(2), v=mo.LogNormal(20), e=mo.LogNormal(3), s=0.3):
    conc = mo.pk(cl=cl * (WT / 70) ** 0.75 * mo.exp(SEX.effect(s)), v=v, bioavailability=0.8)
    return {"pk": mo.observe.Normal(conc, sd=0.1 * conc), "pd": mo.observe.Poisson(e * conc / (1 + conc))}


@mo.model
def occasions(WT, AGE, cl=mo.LogNormal(2, between={"OCC": 0.3}), v=mo.LogNormal(20), b=0.1):
    return mo.observe.LogNormal(mo.pk(cl=cl * AGE, v=v * WT / 70), sd=b)


@mo.model
def saturable(vmax=mo.LogNormal(10), v=mo.LogNormal(20), b=0.1):
    body = mo.state()
    mo.ode({body: -vmax * body / (50 + body)})
    return mo.observe.Normal(body / v, sd=b)


@mo.model
def sometimes_invalid(WT, mean=mo.Normal(1.5, sd=1)):
    return mo.observe.Poisson(mean * WT)


def build_occasion_table():
    """Some subjects have their doses swapped, which no sum shows; some have other occasions, or miss a sample."""
    table = pd.DataFrame({"ID": np.repeat(np.arange(COUNT), 5), "TIME": np.tile([0, 1, 6, 7, 9], COUNT)})
    amounts = np.where((table.ID % 90 == 7) == (table.TIME == 0), 100, 50) * table.TIME.isin([0, 6])
    table = table.assign(AMT=amounts, WT=WEIGHTS[table.ID], AGE=1 + table.TIME * (table.ID % 2) / 10, SITE="x")
    table["OCC"] = 1 + (np.where(table.ID % 3, 5, 8) < table.TIME)
    table["DV"] = np.where((table.AMT > 0) | ((table.ID % 200 == 3) & (table.TIME == 7)), np.nan, 1.0)
    return table


def set_packing(monkeypatch, is_enabled):
    for module in ("packing", "regimen"):
        monkeypatch.setattr(f"monro.population.simulation.{module}.MIN_PACKED_SAMPLE_COUNT", 1 if is_enabled else 10**9)
    monkeypatch.setattr("monro.population.simulation.simulator._CHUNK_SIZE", 333 if is_enabled else 10**9)


def build_regimen(**options):
    return mo.regimen(2, **{"every": 12, "times": TIMES, "WT": WEIGHTS, "SEX": SEXES, "ARM": "a", **options})


@pytest.mark.filterwarnings("ignore:The result was invalid")
@pytest.mark.parametrize(
    ("model", "build_design", "options"),
    [
        (covariates, build_regimen, {"lloq": {"pk": 0.05}, "replicates": 3}),
        (covariates, lambda: build_regimen(per="WT", duration=1, steady=True), {}),
        (covariates, lambda: build_regimen(per="DOSE", DOSE=[0, 5, 9, 5] * 100, rate=4), {"lloq": "DOSE"}),
        (saturable, lambda: mo.regimen(1, per="WT", WT=WEIGHTS, times=TIMES), {"residual": False}),
        (occasions, lambda: mo.read(build_occasion_table()), {}),
        (sometimes_invalid, lambda: mo.regimen(times=TIMES, WT=WEIGHTS), {}),
    ],
)
def test_packed_subjects_match_separate_subjects(monkeypatch, model, build_design, options):
    set_packing(monkeypatch, False)
    expected = mo.simulate(model, build_design(), threads=1, **options)
    set_packing(monkeypatch, True)
    assert packing.pack_subjects(create_design(model, build_design()))
    actual = mo.simulate(model, build_design(), threads=2, **options)
    tolerances = {"rtol": 1e-5, "atol": 1e-5} if model is saturable else {"rtol": 1e-10, "atol": 0}
    # This builds each replicate's table from its data set.
    expected_table = pd.concat(map(expected._build_replicate_table, range(expected.replicates)), ignore_index=True)
    pd.testing.assert_frame_equal(actual.table, expected_table, **tolerances)
    pd.testing.assert_frame_equal(actual.individuals, expected.individuals)
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), **tolerances)
    pd.testing.assert_frame_equal(actual.records(), expected.records(), **tolerances)
    assert actual.redrawn == expected.redrawn


def test_deferred_regimen_has_the_same_records_and_errors(monkeypatch):
    expected, weights = build_regimen(per="WT"), WEIGHTS.copy()
    set_packing(monkeypatch, True)
    deferred = build_regimen(per="WT", WT=weights)
    weights[:] = 0
    mo.simulate(covariates, deferred, threads=1).table  # noqa: B018
    assert "time" not in vars(deferred)
    for actual in (pickle.loads(pickle.dumps(deferred)), deferred):
        assert actual.notes == expected.notes and actual.fingerprint() == expected.fingerprint()
        assert {field.name for field in fields(actual)} <= vars(actual).keys()
    with pytest.raises(mo.DataError, match="AMT"):
        build_regimen(per="WT", WT=np.append(WEIGHTS[1:], -1))
    for name, values in {"WT": np.append(WEIGHTS[1:], -99), "SEX": np.append(SEXES[1:], "x")}.items():
        with pytest.raises(mo.DataError, match=f"subject {COUNT}.*{name}"):
            mo.simulate(covariates, build_regimen(**{name: values}), threads=1)


def test_table_does_not_share_memory_with_the_simulation():
    simulation = mo.simulate(saturable, mo.regimen(1, times=TIMES), replicates=2, threads=1)
    expected, table = simulation.table.copy(), simulation.table
    table.loc[:, ["TIME", "IPRED", "DV"]] = -1.0
    pd.testing.assert_frame_equal(simulation.table, expected)
    pd.testing.assert_frame_equal(simulation.samples(1), expected[4:].reset_index(drop=True))


@pytest.mark.parametrize("seed", [0, 7, 2**32, 3**90])
@pytest.mark.parametrize("purpose", ["a", "simulate"])
def test_generators_match_numpy_seed_sequences(seed, purpose):
    counters = range(0, 1_000_000, 99_999)
    expected = [create_generator(seed, purpose, counter).bit_generator.state for counter in counters]
    assert [rng.bit_generator.state for rng in create_generators(seed, purpose, counters)] == expected


def test_parallel_blocks_raise_the_first_error():
    def process_block(index):
        np.sort(np.random.default_rng(index).random(200_000 if index <= 5 else 1))
        if index >= 5:
            raise ValueError(index)

    with WorkerPool(4) as workers, pytest.raises(ValueError, match=r"^5$"):
        map_blocks(process_block, 40, workers)
