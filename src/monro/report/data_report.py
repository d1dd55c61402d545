"""The report of a data set before any fit, and the demographics table that a fit's report shares with it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Unpack

import numpy as np

from monro.data import Dataset, DataSource, LloqSpec, ReadOptions, read
from monro.formatting import escape_unprintable, format_list, format_significant
from monro.models import Model
from monro.population.diagnostics.bins import compute_first_doses, find_headings, is_dose_name
from monro.population.diagnostics.demographics import (
    CovariateSummary,
    list_covariate_summaries,
    list_subject_headings,
    resolve_headings,
)
from monro.population.diagnostics.result import is_repeatedly_dosed
from monro.report import plots
from monro.report.page import PAGE_OUTPUT, write_page
from monro.report.plots.labels import AxisTexts
from monro.report.plots.raw_data import MAX_SUBJECT_LINES
from monro.report.redaction import find_unused_text_headings, redact_column_descriptions
from monro.report.section import Section, TableRows
from monro.storage.guard import check_replaceable


def write_data_report(
    data: DataSource,
    path: str | os.PathLike[str],
    *,
    by: str | None = None,
    covariates: str | Sequence[str] = (),
    log: bool | None = None,
    labels: AxisTexts = None,
    units: AxisTexts = None,
    lloq: LloqSpec = None,
    **reading: Unpack[ReadOptions],
) -> Dataset:
    """Write one self-contained HTML page on a data set: how it was read, its observations and its demographics.

    Parameters
    ----------
    data
        A file, a pandas or polars table, or a `Dataset`.
    path
        The file to write. An earlier report is replaced atomically.
    by
        A column, such as the study, that splits a plot and the demographics. Another plot is split by the first dose.
    covariates
        More columns to summarise. Text appears only for these and `by`; numeric covariates need no mention.
    log
        Whether DV has a logarithmic axis. If None, it has one when its values are positive and span over 50-fold.
    labels
        Axis labels, keyed by "TIME", "DV" or an endpoint.
    units
        Units for the axis labels, with the same keys. They do not rescale the values.
    lloq
        The lower limit of quantification, as in `read`.
    **reading
        Options of `read`.

    Returns
    -------
    Dataset
        The data as they were read.

    Raises
    ------
    InputError
        If `path` cannot be written or is another kind of file, the data cannot be read, or a column is unknown.
    """
    dataset = read(data, lloq=lloq, **reading)
    check_replaceable(path, PAGE_OUTPUT)
    requested = resolve_headings(dataset, covariates)
    hidden_headings = find_unused_text_headings(dataset, [*requested, *filter(None, [by])])
    sections = []
    if dataset.observed.any():
        headings = [*(x for x in list_subject_headings(dataset) if x not in hidden_headings), *requested]
        sections = [
            _build_observation_section(dataset, by, log, labels, units),
            *build_demographics_sections(
                dataset, None, headings, by, "Left out, as text that could identify a subject"
            ),
        ]
    audit = replace(dataset.audit, columns=redact_column_descriptions(dataset, hidden_headings))
    write_page(path, "data.html", format_source_name(dataset), audit=audit, sections=sections)
    return dataset


def format_source_name(dataset: Dataset) -> str:
    """Return the file's name without its directory."""
    return escape_unprintable(re.split(r"[/\\]", dataset.source)[-1])


def _build_observation_section(
    dataset: Dataset, by: str | None, log: bool | None, labels: AxisTexts, units: AxisTexts
) -> Section:
    plot_data = partial(plots.data, dataset, log=log, labels=labels, units=units)
    figures = [(plot_data(), "All the observations.")]
    is_by_dose = by is not None and is_dose_name(dataset, by)
    has_dose_groups = np.ptp(compute_first_doses(dataset)[dataset.observed]) > 0
    if has_dose_groups and not is_by_dose:
        figures.append((plot_data(by="AMT"), "By the first dose."))
    if by is not None:
        figures.append((plot_data(by=by), f"By {escape_unprintable(by)}."))
    if is_repeatedly_dosed(dataset):
        figures.append((plot_data(x="TAD"), "Against the time after the latest dose."))
    text = f"In each panel, lines join the samples of at most {MAX_SUBJECT_LINES} subjects."
    return Section("Observations", [text] * (len(dataset.ids) > MAX_SUBJECT_LINES), figures=figures)


def build_demographics_sections(
    dataset: Dataset, model: Model | None, names: Collection[str], by: str | None, omission: str
) -> list[Section]:
    """Return a section on the covariates among `names`. `omission` begins the sentence that lists the others."""
    shown_headings = find_headings(dataset, names)
    headings = [heading for heading in dataset.covariate_headings if heading in shown_headings]
    named_headings = shown_headings | find_headings(dataset, [by] if by else [])
    summaries = list_covariate_summaries(dataset, model, headings, by)
    text = ["Each subject's first value, for the subjects that have an observation."] if summaries else []
    if omitted := [heading for heading in list_subject_headings(dataset) if heading not in named_headings]:
        text.append(f"{omission}: {format_list(omitted)}. To include one, name it in --covariates (covariates=).")
    return [Section("Demographics", text, [_format_summaries(summaries)] if summaries else [])] if text else []


def _format_summaries(summaries: Sequence[CovariateSummary]) -> TableRows:
    """Return a column per group, and a row per level or pair of statistics."""
    sizes = dict.fromkeys((summary.group for summary in summaries), 0)
    for summary in summaries:
        sizes[summary.group] += summary.subjects * (summary.covariate == summaries[0].covariate)
    rows = [["Covariate", "", *(f"{escape_unprintable(group)} (n={size:,})" for group, size in sizes.items())]]
    for covariate, own_summaries in groupby(summaries, lambda summary: summary.covariate):
        own_rows = []
        for level, members in groupby(own_summaries, lambda summary: summary.level):
            cells = list(members)
            if level:
                own_rows.append([escape_unprintable(level), *(f"{x.subjects:,} ({x.fraction:.0%})" for x in cells)])
                continue
            own_rows.append(["mean (SD)", *(_format_mean(x) for x in cells)])
            own_rows.append(["median [range]", *(_format_median(x) for x in cells)])
        rows += [["" if index else escape_unprintable(covariate), *row] for index, row in enumerate(own_rows)]
    return rows


def _format_mean(summary: CovariateSummary) -> str:
    return format_significant(summary.mean, 3) + f" ({format_significant(summary.sd, 3)})" * (summary.subjects > 1)


def _format_median(summary: CovariateSummary) -> str:
    median, low, high = (format_significant(x, 3) for x in (summary.median, summary.minimum, summary.maximum))
    return f"{median} [{low}, {high}]" if summary.subjects else ""
