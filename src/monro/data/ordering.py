"""Grouping of records by subject, and their order within a subject."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn, find_run_starts
from monro.data.dataset import EVID_RESET, EVID_RESET_AND_DOSE, EVID_SAMPLE, is_dose_event, make_labels_unique
from monro.data.events import read_labels
from monro.data.occasions import OCCASION_KEY, encode_occasions, list_occasion_headings
from monro.data.options import format_option
from monro.data.rows import RowSet
from monro.frozen import frozen_dataclass

_RESET_OCCASION_HEADING = "OCCevid"  # Monolix's name


@frozen_dataclass
class EventRecords:
    """Rows with their event type and time."""

    rows: RowSet
    evid: IntArray
    observed: BoolArray
    time: FloatArray

    def select_rows(self, indices: IntArray) -> EventRecords:
        return EventRecords(
            self.rows.select_rows(indices), self.evid[indices], self.observed[indices], self.time[indices]
        )

    def copy_rows(self, mask: BoolArray) -> tuple[EventRecords, IntArray]:
        """Return the records with those in `mask` duplicated, and the new index of each first copy."""
        indices = np.flatnonzero(mask)
        return self.select_rows(np.repeat(np.arange(len(mask)), 1 + mask)), indices + np.arange(len(indices))

    @property
    def is_dose(self) -> BoolArray:
        return is_dose_event(self.evid)

    @property
    def is_period_start(self) -> BoolArray:
        """Whether a record is its subject's first, or a reset."""
        return find_run_starts(self.rows.subject.codes) | (self.evid >= EVID_RESET)

    @property
    def is_time_decrease(self) -> BoolArray:
        """Whether a record is earlier than the preceding record of its period."""
        is_earlier: BoolArray = np.concatenate([[False], self.time[1:] < self.time[:-1]])
        return is_earlier & ~self.is_period_start


def sort_records(records: EventRecords, *, may_pass_midnight: bool) -> EventRecords:
    """Return the records grouped by subject, in order of first appearance, and in event order within a subject.

    A row with both a dose and an observation becomes two records. `may_pass_midnight` says that the times are clock
    times without a date, in which a decrease is an error even without doses.
    """
    if (is_observed_dose := records.observed & (records.evid != EVID_SAMPLE)).any():
        records, first_copies = records.copy_rows(is_observed_dose)
        records.observed[first_copies], records.evid[first_copies + 1] = False, EVID_SAMPLE
    records, is_recurring_id = _group_by_subject(records)
    settings, is_decrease = records.rows.settings, records.is_time_decrease
    if settings.conventions == "monolix":
        return _add_reset_occasions(_sort_occasions(records))
    if not is_decrease.any() or not (records.is_dose.any() or settings.unsorted_times or may_pass_midnight):
        return records

    is_unsorted = _find_unsorted_records(records, is_decrease)
    if settings.repeated_ids is None:
        run_indices = np.cumsum(is_recurring_id | find_run_starts(records.rows.subject.codes)) - 1
        run_is_unsorted = np.bincount(run_indices, is_unsorted) > 0
        run_has_dose = np.bincount(run_indices, records.is_dose) > 0
        records.rows.reject_rows(
            is_recurring_id
            & (run_is_unsorted & run_has_dose)[run_indices]
            & (is_decrease | _is_before_last_dose(records)),
            "ID",
            "This ID occurs earlier in the file, and its dosing restarts here. "
            f"Give {format_option('repeated_ids', 'new')} if it is another subject, as in NONMEM, "
            f"or {format_option('repeated_ids', 'same')} if it is the same one, as in Monolix.",
        )
    if settings.unsorted_times is None:
        remedy = (
            "Time goes backwards here, without a reset. Correct it, or give "
            f"{format_option('unsorted_times', 'sort')} to sort each subject's rows, or "
            f"{format_option('unsorted_times', 'reset')} if the clock restarts after a washout."
        )
        if may_pass_midnight:
            remedy += " Past midnight, clock times need a DATE column."
        records.rows.reject_rows(is_unsorted, "TIME", remedy)
    if settings.unsorted_times == "reset":
        records = _insert_resets(records, is_unsorted & is_decrease)
    return records.select_rows(_compute_time_order(records, records.is_period_start))


def _is_before_last_dose(records: EventRecords) -> BoolArray:
    """Return whether each record is no later than the last dose listed above it."""
    last_doses = np.maximum.accumulate(np.where(records.is_dose, np.arange(len(records.time)), 0))
    return records.time <= records.time[np.roll(last_doses, 1)]


def _group_by_subject(records: EventRecords) -> tuple[EventRecords, BoolArray]:
    """Return the records grouped by subject, and a mask of those at which an ID recurred after another."""
    rows = records.rows
    is_run_start = find_run_starts(rows.subject.codes)
    if np.array_equal(rows.subject.codes[is_run_start], np.arange(len(rows.subject.levels))):
        return records, np.zeros(len(rows), bool)
    run_indices = np.cumsum(is_run_start) - 1
    run_ids = [rows.subject.levels[code] for code in rows.subject.codes[is_run_start].tolist()]
    subject_by_id: dict[str, int] = {}
    run_subjects = np.array([subject_by_id.setdefault(label, len(subject_by_id)) for label in run_ids])
    is_recurring = is_run_start & (np.diff(np.maximum.accumulate(run_subjects), prepend=-1) == 0)[run_indices]
    has_unique_ids = len(subject_by_id) == len(run_ids)
    if has_unique_ids or rows.settings.repeated_ids == "new":
        text = "An ID that comes back is a new subject; not so in Monolix"
        rows.add_note(is_recurring, "differences", "repeated_id", text)
        subject = Labels(run_indices, tuple(run_ids) if has_unique_ids else make_labels_unique(run_ids))
        return replace(records, rows=replace(rows, subject=subject)), np.zeros(len(rows), bool)
    text = "An ID that comes back is the same subject; not so in NONMEM"
    rows.add_note(is_recurring, "differences", "repeated_id", text)
    subject = Labels(run_subjects[run_indices], tuple(subject_by_id))
    order = np.argsort(subject.codes, kind="stable")
    return replace(records, rows=replace(rows, subject=subject)).select_rows(order), is_recurring[order]


def _find_unsorted_records(records: EventRecords, is_decrease: BoolArray) -> BoolArray:
    """Return where time decreases, other than at the start of another endpoint's block of samples."""
    rows, is_sample, is_period_start = records.rows, records.evid == EVID_SAMPLE, records.is_period_start
    if rows.settings.conventions == "nonmem":
        return is_decrease
    endpoint = read_labels(rows, "DVID" if "DVID" in rows else "CMT", is_sample)
    period_indices = np.cumsum(is_period_start) - 1
    # Within a period, each endpoint's samples are one series, and the other events are another.
    series = period_indices * (len(endpoint.levels) + 2) + np.where(is_sample, endpoint.codes + 2, 0)
    order = np.argsort(series, kind="stable")
    is_series_start, previous = np.empty(len(rows), bool), np.empty(len(rows), np.int64)
    is_series_start[order], previous[order] = find_run_starts(series[order]), np.roll(order, 1)

    earlier_sample_counts = np.cumsum(is_sample) - is_sample
    follows_samples = earlier_sample_counts > earlier_sample_counts[is_period_start][period_indices]
    is_block_start: BoolArray = is_series_start & is_sample & follows_samples
    blocks = np.cumsum(is_decrease)
    # A dose that is listed in each endpoint's block would be given twice.
    is_repeated_dose = records.is_dose & (records.time == records.time[previous]) & (blocks != blocks[previous])
    is_unsorted_in_series: BoolArray = ~is_series_start & ((records.time < records.time[previous]) | is_repeated_dose)
    return (is_decrease & ~is_block_start) | is_unsorted_in_series


def _sort_occasions(records: EventRecords) -> EventRecords:
    """Apply Monolix's rules: sort by time, with doses first, and with a washout between occasions that overlap."""
    rows = records.rows
    headings = list_occasion_headings(
        [*rows.list_unassigned_headings(), *rows.roles.values()], rows.roles, OCCASION_KEY
    )
    scopes = [records.is_period_start, find_run_starts(rows.subject.codes)]
    codes = encode_occasions((rows.columns[heading] for heading in headings), scopes)
    subjects = rows.subject.codes
    keys = subjects * (codes.max() + 1) + codes
    runs = np.cumsum(find_run_starts(keys), dtype=np.int64)
    # In a subject whose rows are in time order, a label that recurs is a later occasion.
    is_unsorted = np.bincount(subjects, (np.diff(records.time, prepend=0) < 0) & ~scopes[1]) > 0
    keys = np.where(is_unsorted[subjects], keys, -runs)
    _, first_rows, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    occasions = first_rows[key_indices]  # They increase in order of first appearance.
    order = np.argsort(occasions, kind="stable")
    records, occasions = records.select_rows(order), occasions[order]
    _validate_recurring_occasions(records, occasions, runs[order])

    is_washout = _find_washouts(records, find_run_starts(occasions))
    order = _compute_time_order(records, records.is_period_start | is_washout)
    # Sorting moves no record out of its period, so `is_washout` now marks the earliest record of each.
    records = records.select_rows(order)
    occasions = np.repeat(occasions[order], 1 + (is_washout & ~records.is_dose))
    records = _insert_resets(records, is_washout)
    is_sample = ~(records.is_dose | (records.evid == EVID_RESET))
    return records.select_rows(np.lexsort([is_sample, occasions, records.time, np.cumsum(records.is_period_start)]))


def _add_reset_occasions(records: EventRecords) -> EventRecords:
    """Add the level of occasions that Monolix creates from EVID 4. It is also OCC, if there is no other level."""
    rows = records.rows
    is_first = find_run_starts(rows.subject.codes)
    is_start = (records.evid == EVID_RESET_AND_DOSE) & (rows.get_column("EVID").numbers == EVID_RESET_AND_DOSE)
    if (is_start & ~is_first).any() and _RESET_OCCASION_HEADING not in rows.columns:
        if not list_occasion_headings(rows.columns, rows.roles, OCCASION_KEY):
            rows.roles["OCC"] = _RESET_OCCASION_HEADING
        counts = np.cumsum(is_start, dtype=float)
        rows.columns[_RESET_OCCASION_HEADING] = TableColumn(1 + counts - np.maximum.accumulate(counts * is_first))
    return records


def _validate_recurring_occasions(records: EventRecords, occasions: IntArray, runs: IntArray) -> None:
    """Reject an occasion that recurs after another with its dosing restarted. `runs` numbers its blocks of rows."""
    doses = np.flatnonzero(records.is_dose)
    is_restart = np.zeros(len(runs), bool)
    is_restart[doses[1:]] = (
        (np.diff(occasions[doses]) == 0) & (np.diff(runs[doses]) != 0) & (np.diff(records.time[doses]) <= 0)
    )
    remedy = "The dose restarts an occasion that is listed earlier. Give each occasion its own number."
    records.rows.reject_rows(is_restart & (records.evid < EVID_RESET), "TIME", remedy)


def _find_washouts(records: EventRecords, is_occasion_start: BoolArray) -> BoolArray:
    """Return the first record of each occasion whose times overlap those of an earlier occasion of its period."""
    is_period_start = records.is_period_start
    starts = np.flatnonzero(is_occasion_start | is_period_start)
    lows, highs = np.minimum.reduceat(records.time, starts), np.maximum.reduceat(records.time, starts)
    is_washout = np.zeros(len(records.time), bool)
    earliest = latest = 0.0
    for start, low, high in zip(starts.tolist(), lows.tolist(), highs.tolist(), strict=True):
        is_washout[start] = not is_period_start[start] and low < latest and high >= earliest
        is_new_period = is_period_start[start] or is_washout[start]
        earliest, latest = (low, high) if is_new_period else (min(low, earliest), max(high, latest))
    return is_washout


def _insert_resets(records: EventRecords, mask: BoolArray) -> EventRecords:
    """Return the records with a reset before each record in `mask`."""
    if not mask.any():
        return records
    records.rows.add_note(
        mask, "differences", "washout", "A washout where the clock restarts; NONMEM needs EVID 3 or 4"
    )
    is_dose = mask & records.is_dose
    records = replace(records, evid=np.where(is_dose, EVID_RESET_AND_DOSE, records.evid))
    records, first_copies = records.copy_rows(mask & ~is_dose)
    records.observed[first_copies], records.evid[first_copies] = False, EVID_RESET
    return records


def _compute_time_order(records: EventRecords, is_start: BoolArray) -> IntArray:
    """Return the stable order by time within the periods that start at `is_start`."""
    rows = records.rows
    periods = np.cumsum(is_start) - 1
    is_before_reset = (records.evid[is_start] >= EVID_RESET)[periods] & (records.time < records.time[is_start][periods])
    rows.reject_rows(is_before_reset, "TIME", "It is earlier than the reset above it. Move the row to its period.")
    text = "Rows are sorted by time; NONMEM would refuse them"
    rows.add_note(records.is_time_decrease & ~is_start, "differences", "sorted", text)
    return np.lexsort([records.time, periods])
