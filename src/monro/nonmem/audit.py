"""Check the estimates of a finished NONMEM run."""

from __future__ import annotations

import math
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from monro.data.sources import read_text
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_aligned_rows, format_significant
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.stream import StreamProblem, read_control_stream
from monro.keywords import guard_keywords
from monro.nonmem.elements import flatten_values, list_element_names, list_element_sources, unflatten_values
from monro.nonmem.steps import StepResult
from monro.population.estimation.fitting import evaluate, fit
from monro.population.result.fit import Fit
from monro.population.result.settings import APPROXIMATION_NAMES
from monro.storage.schema import JsonObject
from monro.traces.nonmem import FIRST_RESULT_ROW, TITLE_PATTERN

_KINDS = ("THETA", "SIGMA", "OMEGA")
# Fortran omits the E before an exponent of three digits.
_BARE_EXPONENT = re.compile(r"(?<=\d)(?=[+-]\d)")
# A larger difference from NONMEM's objective is reported. The second is for one with Monte Carlo error.
_MAX_DIFFERENCE, _MAX_NOISY_DIFFERENCE = 0.2, 5.0
_LINE_WIDTH = 100


@guard_keywords
@dataclass(frozen=True, eq=False, repr=False)
class RunAudit:
    """The result of `audit_nonmem_run`. Printing it gives the findings and a table.

    The dicts have the estimated elements, by the names of the .ext file's columns. A distance is from NONMEM's estimate
    to the optimum, in standard errors, and is NaN if it could not be measured. For OMEGA and SIGMA it is that of the SD
    or of the correlation.

    Attributes
    ----------
    fit
        monro's evaluation at NONMEM's estimates, by the method of the last step that estimates.
    reported_objective
        The objective function value in the .ext file. NaN if it is not that method's, as with SAEM or ITS.
    objective
        That method's value at NONMEM's estimates, on NONMEM's scale.
    decrease
        How much lower it is after a local minimisation from those estimates.
    estimates
        NONMEM's estimates.
    distances
        The distances to the minimum of that method's objective.
    exact_distances
        The distances to the maximum of the exact likelihood.
    exact_decrease
        How much lower the exact -2LL is at its maximum than at NONMEM's estimates.
    """

    fit: Fit
    reported_objective: float
    objective: float
    decrease: float
    estimates: dict[str, float]
    distances: dict[str, float]
    exact_distances: dict[str, float]
    exact_decrease: float

    @property
    def verdict(self) -> str:
        """`"arrived"` if every estimate is within 0.25 standard errors of its objective's minimum."""
        return self.fit.verdict

    @property
    def is_reproduced(self) -> bool:
        """False if `objective` differs from `reported_objective`, so that the verdict may be about another function."""
        max_difference = _MAX_NOISY_DIFFERENCE if self.fit.objective == "exact" else _MAX_DIFFERENCE
        return math.isnan(self.reported_objective) or abs(self.objective - self.reported_objective) <= max_difference

    def summary(self) -> JsonObject:
        """Return the results as JSON data.

        Returns
        -------
        dict
            What `monro audit --json` prints.
        """
        names = "verdict reported_objective objective is_reproduced decrease estimates distances exact_distances"
        return {name: getattr(self, name) for name in names.split()} | {
            "exact_decrease": self.exact_decrease,
            "method": self.fit.objective,
            "explanation": self.fit.explanation,
        }

    def __repr__(self) -> str:
        method = APPROXIMATION_NAMES.get(self.fit.objective, "exact")
        sentences = [f"At NONMEM's estimates the {method} objective is {self.objective:.3f}"]
        sentences[0] += (
            "." if math.isnan(self.reported_objective) else f"; NONMEM reported {self.reported_objective:.3f}."
        )
        if not self.is_reproduced:
            sentences[0] += (
                " These differ: the stream or its data have changed since the run, or the two programs found different "
                "conditional modes. What follows is about monro's value."
            )
        sentences.append(f"Verdict: {self.verdict}. {self.fit.explanation}")
        if math.isfinite(self.decrease):
            sentences.append(f"A minimisation from there lowers the objective by {self.decrease:.3f}.")
        measured = {name: abs(x) for name, x in self.exact_distances.items() if math.isfinite(x)}
        if name := max(measured, key=measured.__getitem__, default=""):
            sentences.append(
                f"The exact maximum is up to {measured[name]:.2f} standard errors away ({name}), and the exact -2LL is "
                f"{self.exact_decrease:.2f} lower there."
            )
        else:
            sentences.append("The search for the exact maximum did not arrive, so its distance is not known.")
        rows = [["parameter", "NONMEM's estimate", "SEs to the minimum", "SEs to the exact maximum"]]
        for name, value in self.estimates.items():
            distances = self.distances[name], self.exact_distances[name]
            rows.append([name, format_significant(value), *(f"{x:+z.2f}" * math.isfinite(x) for x in distances)])
        lines = [textwrap.fill(escape_unprintable(sentence), _LINE_WIDTH) for sentence in sentences]
        return "\n".join([*lines, "", *format_aligned_rows(rows, (1, 2, 3))])


def audit_nonmem_run(
    path: str | os.PathLike[str],
    *,
    ext: str | os.PathLike[str] | None = None,
    seed: int = 1,
    threads: int | None = None,
) -> RunAudit:
    """Measure how far a finished NONMEM run is from its own objective's minimum, and from the exact maximum.

    It concerns the first problem, and writes no file.

    Parameters
    ----------
    path
        The control stream.
    ext
        NONMEM's .ext file. Default: the one beside the stream.
    seed
        The seed of the Monte Carlo draws for the exact likelihood.
    threads
        The number of threads. Default: one per core.

    Returns
    -------
    RunAudit
        The verdict and the distances.

    Raises
    ------
    InputError
        If the stream is invalid or estimates nothing from its data, or the .ext file has no final estimates for it.
    """
    problem = read_control_stream(path := Path(path).expanduser()).problems[0]
    specification = problem.specification
    if specification.simulation or not specification.estimation_steps:
        raise specification.get_line("SIMULATION").build_error(
            "An audit needs $ESTIMATION and no $SIMULATION, since NONMEM's simulated data cannot be reproduced."
        )
    last_step = specification.estimation_steps[-1]
    step = next((x for x in reversed(specification.estimation_steps) if not x.is_evaluation), last_step)
    problem, model, method = problem.prepare_step(step)
    values, reported = _read_estimates(
        _find_ext_path(path, problem) if ext is None else Path(ext).expanduser(), problem
    )
    starts = problem.parameter_map.convert_to_model(values)
    model = model.starting_at({label: starts[label] for label in model.free})
    at_estimates = evaluate(model, problem.dataset, method=method, seed=seed, threads=threads)
    minimum = fit(model, problem.dataset, method=method, check_exact=False, starts=0, seed=seed, threads=threads)

    distances = {label: (x.value - starts[label]) / x.se for label in model.free for x in [minimum.estimates[label]]}
    distances = distances if minimum.arrived else {}
    decrease = max(at_estimates.penalised_deviance - minimum.penalised_deviance, 0.0)
    exact_distances, exact_decrease = (distances, decrease) if method == "auto" else ({}, math.nan)
    if at_estimates.exact_distance:
        exact_distances, exact_decrease = (
            dict(at_estimates.exact_distance.distances),
            at_estimates.exact_distance.decrease,
        )
    sources = dict(zip(list_element_names(values), list_element_sources(problem.parameter_map, model), strict=True))
    is_comparable = last_step.method == step.method and last_step.nonmem_method not in ("SAEM", "ITS")
    return RunAudit(
        fit=at_estimates,
        reported_objective=reported if is_comparable else math.nan,
        objective=StepResult(problem, last_step, model, at_estimates, values, 0.0).objective,
        decrease=decrease,
        estimates={name: x for name, x in zip(sources, flatten_values(values).tolist(), strict=True) if sources[name]},
        distances={name: distances.get(label, math.nan) for name, label in sources.items() if label},
        exact_distances={name: exact_distances.get(label, math.nan) for name, label in sources.items() if label},
        exact_decrease=exact_decrease,
    )


def _find_ext_path(path: Path, problem: StreamProblem) -> Path:
    file_name = PureWindowsPath(problem.specification.estimation_steps[-1].options.get("FILE", "")).name
    for candidate in (path.parent / file_name, path.with_suffix(".ext")):
        if candidate.is_file():
            return candidate
    raise DataError(
        f"There is no file {path.with_suffix('.ext')} with NONMEM's estimates; those of a listing have too few digits. "
        "Give its path with --ext (ext=)."
    )


def _read_estimates(path: Path, problem: StreamProblem) -> tuple[ParameterValues, float]:
    """Return the final estimates and objective in the last table of the first problem."""
    text = read_text(path)
    titles = [title for title in TITLE_PATTERN.finditer(text) if not re.search(r"Problem=(?!1\b)", title[0])]
    lines = TITLE_PATTERN.split(text[titles[-1].end() :])[0].splitlines() if titles else []
    rows = (line.replace(",", " ").split() for line in lines)
    if (cells := next((row for row in rows if row[:1] == [str(FIRST_RESULT_ROW)]), None)) is None:
        raise DataError(
            f"{path} has no final estimates (the row {FIRST_RESULT_ROW} of the last table). Give the .ext file of a "
            "finished run; `monro trace` checks an unfinished SAEM run."
        )
    headings = re.findall(r"[A-Za-z]\w*(?:\([^)]*\))?", lines[0])
    try:
        numbers = {x: float(_BARE_EXPONENT.sub("E", y)) for x, y in zip(headings, cells, strict=True)}
    except ValueError:
        raise DataError(
            f"{path}: the row {FIRST_RESULT_ROW} must have a number under each heading. Use another copy."
        ) from None
    names, elements = list_element_names(problem.initial_values), []
    for kind in _KINDS:
        # The headings may be symbolic, and those of a prior follow the others.
        own_names, stored = (
            [x for x in names if x.startswith(kind)],
            [y for x, y in numbers.items() if x.startswith(kind)],
        )
        if len(stored) < len(own_names):
            raise DataError(f"{path} has no {own_names[len(stored)]}, so it is not from this stream. Use --ext (ext=).")
        elements += [numbers.get(name, value) for name, value in zip(own_names, stored, strict=False)]
    return unflatten_values(np.array(elements), problem.initial_values), numbers[headings[-1]]
