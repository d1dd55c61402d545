"""The simulated studies of `waiting.py`. Each function writes a model file and a data file, and returns their paths."""

from pathlib import Path

import numpy as np
import pandas as pd
from designs import STUDY_DESIGNS
from study import simulate_problem

import monro as mo

StudyPaths = tuple[Path, Path]
SAMPLE_TIMES = [0.5, 1.5, 3, 6, 12, 24]


def write_study(
    stem: Path, arguments: list[str], body: list[str], design: object, start: dict[str, float], options: str = ""
) -> StudyPaths:
    """Simulate `design` at the values in `arguments`, and write the model with the starting values `start`."""
    model_path, data_path = stem.with_suffix(".py"), stem.with_suffix(".csv")
    source = f"import monro as mo\n\n@mo.model{options}\ndef model({', '.join(arguments)}):\n"
    source += "".join(f"    {line}\n" for line in body)
    model_path.write_text(source)
    mo.simulate(mo.load_model(model_path), design, seed=7, threads=1).records(0).to_csv(data_path, index=False)
    model_path.write_text(f"{source}\nmodel = model.starting_at({start})\n")
    return model_path, data_path


def write_design_study(directory: Path, design_name: str, seed: int) -> StudyPaths:
    """A design of the robustness study, from its poor start."""
    model, _, start = simulate_problem(design_name, seed)
    stem = directory / f"design_{seed}_{''.join(filter(str.isalnum, design_name))}"
    stem.with_suffix(".py").write_text(
        f"import designs\n\nmodel = designs.STUDY_DESIGNS[{design_name!r}].model.starting_at("
        f"{ {name: float(value) for name, value in start.items()} })\n"
    )
    simulation = mo.simulate(model, STUDY_DESIGNS[design_name].build_records(seed), seed=seed, threads=1)
    simulation.records().to_csv(stem.with_suffix(".csv"), index=False)
    return stem.with_suffix(".py"), stem.with_suffix(".csv")


def write_chain_study(directory: Path, state_count: int, is_saturable: bool) -> StudyPaths:
    """30 subjects and a chain of ODE states, whose last has saturable or linear elimination."""
    arguments = [f"{name}=mo.LogNormal({value}, sd=0.3)" for name, value in (("mtt", 2), ("vmax", 9), ("v", 19))]
    body = [
        f"states = [mo.state(cmt=index + 1) for index in range({state_count})]",
        "conc = states[-1] / v",
        f"flows = [0, *({state_count - 1} / mtt * state for state in states[:-1])]",
        f"flows.append(vmax * conc / {'(3 + conc)' if is_saturable else 4})",
        "mo.ode({state: flows[index] - flows[index + 1] for index, state in enumerate(states)})",
        "return mo.observe.Normal(conc, sd=s)",
    ]
    start = {"mtt": 1.5, "vmax": 12, "v": 25, "s": 0.4} | dict.fromkeys(("sd(mtt)", "sd(vmax)", "sd(v)"), 0.5)
    design = mo.regimen(150, times=SAMPLE_TIMES, subjects=30)
    stem = directory / f"chain_{state_count}_{is_saturable}"
    return write_study(stem, [*arguments, "s=mo.Positive(0.2)"], body, design, start)


def write_correlated_study(directory: Path, effect_count: int) -> StudyPaths:
    """100 subjects and nine exponential decays, whose first `effect_count` parameters have correlated effects."""
    values = {f"{name}{index}": value for index in range(9) for name, value in (("a", 10), ("k", 0.3))}
    random_names = tuple(values)[:effect_count]
    arguments = [
        f"{name}=mo.LogNormal({value}, sd=0.3)" if name in random_names else f"{name}={value}"
        for name, value in values.items()
    ]
    endpoints = ", ".join(f"{i + 1}: mo.observe.Normal(a{i} * mo.exp(-k{i} * TIME), sd=s)" for i in range(9))
    design = pd.MultiIndex.from_product([range(1, 101), (0.5, 2, 4, 8), range(1, 10)], names=["ID", "TIME", "DVID"])
    start = {name: 1.3 * values[name] for name in random_names} | {f"sd({name})": 0.5 for name in random_names}
    return write_study(
        directory / f"correlated_{effect_count}",
        ["TIME", *arguments, "s=mo.Positive(0.5)"],
        [f"return {{{endpoints}}}"],
        design.to_frame(index=False),
        start | {"s": 1},
        f"(correlated=[{random_names}])",
    )


def write_covariate_study(directory: Path, covariate_count: int) -> StudyPaths:
    """200 subjects and one compartment, with covariates that alternate between log cl and log v."""
    indices = range(covariate_count)
    covariates = {f"X{index}": np.random.default_rng(index).normal(size=200) for index in indices}
    arguments = [f"{name}=mo.LogNormal({value}, sd=0.3)" for name, value in (("ka", 1.3), ("cl", 2.2), ("v", 19))]
    arguments += ["s=mo.Positive(0.15)", *(f"b{index}=mo.Real(0.05)" for index in indices)]
    cl_term, v_term = (" + ".join(["0.0", *(f"b{i} * X{i}" for i in indices[first::2])]) for first in (0, 1))
    body = [
        f"conc = mo.pk(ka=ka, cl=cl * mo.exp({cl_term}), v=v * mo.exp({v_term}))",
        "return mo.observe.Normal(conc, sd=s * conc)",
    ]
    start = {"ka": 1, "cl": 3, "v": 25, "s": 0.2} | {f"b{index}": 0 for index in indices}
    design = mo.regimen(150, times=SAMPLE_TIMES, subjects=200, **covariates)
    return write_study(directory / f"covariates_{covariate_count}", [*covariates, *arguments], body, design, start)


def write_occasion_study(directory: Path, occasion_count: int) -> StudyPaths:
    """250 subjects and transit absorption. Each occasion has a dose, four samples, and its own cl and mtt."""
    rows = [
        (subject, occasion + 1, 24 * occasion + time, 0 if time else 450)
        for subject in range(1, 251)
        for occasion in range(occasion_count)
        for time in (0, 0.75, 1.5, 3, 8)
    ]
    arguments = [
        'cl=mo.LogNormal(19, sd=0.3, between={"OCC": 0.2})',
        'mtt=mo.LogNormal(1, sd=0.3, between={"OCC": 0.4})',
        "v=mo.LogNormal(53, sd=0.3)",
        *(f"{name}=mo.Positive({value})" for name, value in (("ka", 1.5), ("n", 5), ("a", 0.1), ("b", 0.15))),
    ]
    body = ["conc = mo.pk(ka=ka, cl=cl, v=v, transit=n, mtt=mtt)", "return mo.observe.Normal(conc, sd=a + b * conc)"]
    design = pd.DataFrame(rows, columns=["ID", "OCC", "TIME", "AMT"])
    start = {"cl": 15, "mtt": 1.3, "v": 65, "ka": 1.2, "n": 4, "a": 0.2, "b": 0.2}
    return write_study(directory / f"occasions_{occasion_count}", arguments, body, design, start)
