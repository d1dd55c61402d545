"""Classification of rows as samples, doses and resets, and validation of their columns."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from monro.data.censoring import LLOQ_REMEDY
from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn
from monro.data.dataset import EVID_SAMPLE, is_dose_event
from monro.data.headings import UNSUPPORTED_COLUMNS, find_heading, normalise_heading
from monro.data.limits import MAX_ADDITIONAL_DOSES
from monro.data.options import format_option
from monro.data.rows import RowSet
from monro.data.times import read_durations
from monro.frozen import frozen_dataclass

ScalarT = TypeVar("ScalarT", bound=np.generic)


def _is_one_of(values: FloatArray, *codes: int) -> BoolArray:
    """Return `np.isin(values, codes)`, without its copy of a broadcast array."""
    mask: BoolArray = values == codes[0]
    for code in codes[1:]:
        mask |= values == code
    return mask


def _find_dropped_headings(rows: RowSet) -> set[str]:
    return {find_heading(name, rows.columns, rows.source) for name in rows.settings.drop}


def reject_unsupported_columns(rows: RowSet) -> None:
    """Raise CellError if the rows use a NONMEM data item that is not implemented."""
    dropped = _find_dropped_headings(rows)
    for heading, column in rows.columns.items():
        if heading.upper() in UNSUPPORTED_COLUMNS and heading not in dropped:
            remedy = (
                f"NONMEM's {heading.upper()} is not supported. To ignore it, give {format_option('drop', heading)}."
            )
            rows.reject_rows(~column.is_empty() & (column.numbers != 0), heading, remedy)


def assign_dose_column(rows: RowSet) -> None:
    """Give a DOSE column the role AMT, if there is no AMT and it is empty or 0 on the samples."""
    unassigned = rows.columns.keys() - rows.roles.values() - _find_dropped_headings(rows)
    candidates = [heading for heading in unassigned if normalise_heading(heading) == "DOSE"]
    if "AMT" in rows or not (candidates or "DOSE" in rows):
        return
    heading = rows.roles.get("DOSE") or find_heading("DOSE", sorted(candidates), rows.source)
    column = rows.columns[heading]
    is_filled = ~column.is_empty() & (column.numbers != 0)
    if "EVID" in rows:
        is_sample = rows.get_numbers("EVID") == EVID_SAMPLE
    else:
        is_sample = (np.abs(rows.get_column("DV").numbers) > 0) & ~(rows.get_numbers("MDV") > 0)
    # A dose level, which is a covariate, is filled on all of a subject's rows or, for placebo, on none.
    has_filled, has_unfilled = (np.bincount(rows.subject.codes, mask) > 0 for mask in (is_filled, ~is_filled))
    if not (has_filled & has_unfilled).any():
        return
    if (is_filled & is_sample).any():
        text = f"{heading} is filled on samples, so it is a covariate. If it is the amount, map AMT to it"
        rows.add_note(is_filled & is_sample, "warnings", "dose_column", text)
    else:
        rows.roles["AMT"] = heading


def classify_rows(rows: RowSet) -> tuple[IntArray, BoolArray]:
    """Return each row's EVID, and whether it has a scored observation. A dose row may have one."""
    settings = rows.settings
    explicit_evid, mdv, amount, dv = (rows.get_numbers(role) for role in ("EVID", "MDV", "AMT", "DV"))
    has_evid, has_mdv = ~np.isnan(explicit_evid), ~np.isnan(mdv)
    rows.reject_rows(
        has_evid & ~_is_one_of(explicit_evid, *range(5)),
        "EVID",
        "EVID must be 0 (sample), 1 (dose), 2 (other), 3 (reset) or 4 (reset and dose); "
        "rxode2's further codes are not supported.",
    )
    rows.reject_rows(has_mdv & ~_is_one_of(mdv, 0, 1, 100, 101), "MDV", "MDV must be 0 (scored) or 1 (not scored).")
    rows.reject_rows(amount < 0, "AMT", "A dose cannot be negative.")

    is_excluded, has_amount, has_dv, has_nonzero_dv = mdv > 0, amount > 0, ~np.isnan(dv), np.abs(dv) > 0
    implies_dose = has_amount
    if "SS" in rows and "RATE" in rows:
        is_constant_infusion = (
            (rows.get_numbers("SS") > 0) & (np.abs(rows.get_numbers("RATE")) > 0) & (read_durations(rows, "II") == 0)
        )
        implies_dose = implies_dose | (is_constant_infusion & (is_excluded | ~has_nonzero_dv))
    evid = (np.where(has_evid, explicit_evid, implies_dose) if has_evid.any() else implies_dose).astype(np.int64)
    is_sample, is_dose = evid == EVID_SAMPLE, is_dose_event(evid)

    is_dose_with_dv = is_dose & ~has_evid & has_dv & ~is_excluded
    if settings.dose_with_dv is None:
        rows.reject_rows(
            is_dose_with_dv & ~has_mdv & has_nonzero_dv,
            "DV",
            "The row also has a dose, and no EVID or MDV resolves which applies. "
            f"Give {format_option('dose_with_dv', 'both')} as in Monolix, "
            f"or {format_option('dose_with_dv', 'dose')} as in NONMEM.",
        )
    is_observed_dose = is_dose_with_dv & (has_mdv if settings.dose_with_dv is None else settings.dose_with_dv == "both")
    text = "A dose, then an observation, from one row; NONMEM reads only a dose"
    rows.add_note(is_observed_dose, "differences", "dose_with_dv", text)

    is_empty_sample = is_sample & ~is_excluded & ~has_dv & ("DV" in rows)
    observed = (is_sample & ~is_excluded & has_dv) | is_observed_dose
    if settings.empty_cells == "zero":
        observed |= is_empty_sample
        rows.add_note(is_empty_sample, "warnings", "empty_dv", "An empty DV is scored as a measured 0, as in NONMEM")
    else:
        rows.add_note(is_empty_sample, "skipped", "empty_dv", "Samples with an empty DV are not scored")
        text = "An empty DV is no observation; NONMEM scores it as a measured 0"
        rows.add_note(is_empty_sample, "differences", "empty_dv", text)
    rows.add_note(is_sample & is_excluded, "skipped", "mdv", "Samples that MDV leaves out")
    has_unused_dv = ~is_sample & ~is_observed_dose & has_nonzero_dv
    rows.add_note(has_unused_dv, "skipped", "dv_on_event", "DV on rows that are not samples")

    has_unused_amount = has_amount & ~is_dose
    if not (has_unused_amount & observed).any():  # Otherwise AMT is repeated on every row.
        remedy = "EVID is 0, but there is no observation. For a dose, set EVID to 1."
        rows.reject_rows(has_unused_amount & is_sample, "AMT", remedy)
    if "RATE" in rows and "AMT" in rows and observed.any():
        is_sample_with_rate = is_sample & (rows.get_column("RATE").numbers > 0)
        if not (is_sample_with_rate & observed).any():
            remedy = "The row has a RATE, and an infusion needs its amount."
            rows.reject_rows(is_sample_with_rate & ~has_evid & ~has_nonzero_dv, "AMT", remedy)
    rows.add_note(has_unused_amount, "skipped", "stray_amount", "Amounts on rows that EVID says are not doses")
    return evid, observed


@frozen_dataclass
class DoseColumns:
    """The dose arrays of a `Dataset`: one element per row, and 0 on rows that are not doses."""

    amount: FloatArray
    rate: FloatArray
    duration: FloatArray
    interval: FloatArray
    additional: IntArray
    steady: IntArray


def read_doses(all_rows: RowSet, is_dose: BoolArray) -> DoseColumns:
    """Validate and return the dose columns. Cells outside `is_dose` are not read."""
    dose_indices = np.flatnonzero(is_dose)
    rows = all_rows.select_rows(dose_indices)
    amount, rate, additional, steady = (rows.get_numbers(role, 0.0) for role in ("AMT", "RATE", "ADDL", "SS"))
    duration, interval = read_durations(rows, "DUR"), read_durations(rows, "II")
    remedy = "A dose cannot switch its compartment off. Put the negative CMT on a separate row with EVID 2."
    rows.reject_rows(rows.get_column("CMT").numbers < 0, "CMT", remedy)
    if rows.settings.conventions == "monolix":
        rate = np.maximum(rate, 0)
    is_constant_infusion = (steady > 0) & (amount == 0) & (interval == 0) & (rate != 0)
    if rows.settings.empty_cells != "zero":
        lacks_amount = rows.get_column("AMT").is_empty() & ~is_constant_infusion
        rows.reject_rows(lacks_amount, "AMT", "A dose needs an amount; write 0 for a placebo.")
    total_additional = np.bincount(rows.subject.codes, np.minimum(additional, 2 * MAX_ADDITIONAL_DOSES))
    for is_invalid, role, remedy in (
        ((rate < 0) & ~_is_one_of(rate, -1, -2), "RATE", "RATE must be 0, positive, -1 or -2."),
        (is_constant_infusion & (rate == -2), "RATE", "A constant infusion needs a RATE that is positive or -1."),
        (duration < 0, "DUR", "A duration cannot be negative."),
        (interval < 0, "II", "A dosing interval cannot be negative."),
        (~_is_one_of(steady, 0, 1, 2, 3), "SS", "SS must be 0, 1 (replace the state) or 2 (add to it)."),
        (additional < 0, "ADDL", "A negative ADDL (an empirical steady state) is not supported. Use SS 1."),
        (additional != np.floor(additional), "ADDL", "ADDL must be an integer."),
        ((additional > 0) & (interval == 0), "II", "ADDL needs a positive dosing interval."),
        ((steady > 0) & (interval == 0) & (amount > 0), "II", "SS needs a positive dosing interval."),
        (
            (total_additional[rows.subject.codes] > MAX_ADDITIONAL_DOSES) & (additional > 0),
            "ADDL",
            f"The subject's ADDL doses exceed the limit of {MAX_ADDITIONAL_DOSES:,}. Use SS 1 for a long run-in.",
        ),
    ):
        rows.reject_rows(is_invalid, role, remedy)
    has_rate_and_duration = (rate > 0) & (duration > 0) & (amount > 0)
    implied_duration = amount / np.where(has_rate_and_duration, rate, 1)
    rows.reject_rows(
        has_rate_and_duration & ~np.isclose(implied_duration, duration, rtol=0.02, atol=0),
        "DUR",
        f"AMT / RATE gives another duration. Use only one of them, as with {format_option('drop', 'RATE')}.",
    )
    is_zero_dose = (amount == 0) & ~is_constant_infusion
    duration = np.where((rate != 0) | is_zero_dose, 0.0, duration)
    # SS 3 is SS 1 with an initial guess for NONMEM's solver.
    steady = np.where(is_zero_dose & (interval == 0), 0, np.where(steady == 3, 1, steady))

    for mask, topic, text in (
        (steady > 0, "steady_state", "Steady state is solved; Monolix gives five earlier doses"),
        (rate < 0, "modelled_rate", "The model gives the rate or duration; Monolix gives a bolus"),
        (duration > 0, "duration", "The duration column makes an infusion; NONMEM does not read it"),
    ):
        rows.add_note(mask, "differences", topic, text)

    def expand_to_all_rows(values: NDArray[ScalarT]) -> NDArray[ScalarT]:
        expanded = np.zeros(len(is_dose), values.dtype)
        if values.any():  # Zero pages that are never written use no memory.
            expanded[dose_indices] = values
        return expanded

    return DoseColumns(
        amount=expand_to_all_rows(amount),
        rate=expand_to_all_rows(np.where(is_zero_dose, 0.0, rate)),
        duration=expand_to_all_rows(duration),
        interval=expand_to_all_rows(np.where((additional > 0) | (steady > 0), interval, 0.0)),
        additional=expand_to_all_rows(additional.astype(np.int64)),
        steady=expand_to_all_rows(steady.astype(np.int64)),
    )


def read_labels(rows: RowSet, role: str, mask: BoolArray) -> Labels:
    """Return the labels of the rows in `mask`. 0 means no label, unless it is one of several endpoints."""
    if role not in rows:
        return Labels.create_empty(len(rows))
    column = rows.get_column(role)
    text = None if column.text is None else column.text.apply_mask(mask)
    numbers = np.abs(column.numbers) if role == "CMT" else column.numbers  # The sign switches a compartment off.
    labels = TableColumn(np.where(mask, numbers, np.nan), text).encode_labels()
    if role == "DVID" and len(labels.levels) > 1:
        return labels
    return labels.replace_levels(None if level == "0" else level for level in labels.levels)


def read_censoring(rows: RowSet, is_sample: BoolArray, observed: BoolArray) -> tuple[IntArray, FloatArray]:
    """Return each row's censoring code, and the other end of its censoring interval (NaN if it is unbounded)."""
    if "CENS" not in rows:
        rows.roles.pop("LIMIT", None)
        return np.zeros(len(rows), np.int64), np.broadcast_to(np.nan, len(rows))
    cens, dv = rows.get_numbers("CENS", 0.0), rows.get_numbers("DV")
    rows.reject_rows(is_sample & ~_is_one_of(cens, 0, 1, -1), "CENS", "CENS must be 0, 1 (below DV) or -1 (above DV).")
    if "DV" in rows:
        lacks_dv = is_sample & (cens != 0) & np.isnan(dv) & ~(rows.get_numbers("MDV") > 0)
        rows.reject_rows(lacks_dv, "DV", f"A censored row needs its limit in DV. Otherwise, {LLOQ_REMEDY}.")
    censored = np.where(observed, cens, 0).astype(np.int64)
    column = rows.get_column("LIMIT")
    if column.text is not None:
        levels = (None if level.lower().strip("+-") == "inf" else level for level in column.text.levels)
        rows.reject_rows(column.text.replace_levels(levels).codes >= 0, "LIMIT", "It must be a number, or empty.")
    limit = np.where(censored != 0, column.numbers, np.nan)
    remedy = "LIMIT must be below DV when CENS is 1, and above it when CENS is -1."
    rows.reject_rows(censored * (dv - limit) <= 0, "LIMIT", remedy)
    return censored, limit
