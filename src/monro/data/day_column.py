"""The column that gives each row's day, and whether TIME is the time of that day or the elapsed time."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property

import numpy as np

from monro.data.columns import BoolArray, FloatArray, IntArray, TableColumn, find_run_starts
from monro.data.dataset import EVID_RESET, is_dose_event
from monro.data.dates import SECONDS_PER_DAY, SECONDS_PER_HOUR, is_date, map_text_cells, read_days, split_timestamp
from monro.data.headings import DATE_ORDER_BY_HEADING, DAYS_PER_TIME_UNIT, find_role, normalise_heading
from monro.data.occasions import find_fill_rows
from monro.data.options import format_mapping, format_option
from monro.data.rows import RowSet
from monro.errors import DataError
from monro.frozen import frozen_dataclass

_QUALIFIERS = "SAMPLE|SAMPLING|COLLECTION|STUDY|VISIT|EVENT|RECORD|OBSERVATION|OBS|ACTUAL|CALENDAR|PK|OF|NO|NUMBER"
# The keys of headings that name the day of the row itself, with those of CDISC.
_ROW_DAY_KEY = re.compile(rf"(?:{_QUALIFIERS})*(?:DATE|DAY|DATETIME|DATUM)(?:{_QUALIFIERS})*|ADT|ADTM|ADY|PCDTC|PCDY")
# The keys of other headings that name a day, such as that of an assay.
_OTHER_DAY_KEY = re.compile(
    r".*(?:DATE|(?<!PER)(?<!/)DAY|DATUM).*|.*(?:(?<!BO)(?<!STU)DY|DTC?)|D|TAG|JOUR|D[IÍ]A|DAG|FECHA|VISIT(?:NO|NUM)?"
)
_WEEKDAY = re.compile(r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?", re.IGNORECASE)
# The key of a column -> the largest day number that could count from the start of one of its units.
_MAX_DAY_BY_KEY = {"WEEK": 7, "MONTH": 31, "CYCLE": 56}


def find_first_rows(rows: RowSet, evid: IntArray) -> IntArray:
    """Return, for each row, the index of the row at which its clock starts: its subject's first, or a reset."""
    indices, codes = np.arange(len(rows)), rows.subject.codes
    order = indices if rows.settings.repeated_ids == "new" else np.argsort(codes, kind="stable")
    is_start = find_run_starts(codes[order]) | ((evid[order] >= EVID_RESET) & (rows.settings.conventions != "monolix"))
    first_rows = np.empty_like(indices)
    first_rows[order] = order[np.maximum.accumulate(np.where(is_start, indices, 0))]
    return first_rows


def find_date_changes(column: TableColumn, first_rows: IntArray) -> BoolArray:
    """Return whether each row has a date, and one that differs from the earliest date of its period."""
    if column.text is not None:
        dates = column.text.replace_levels(split_timestamp(cell)[0] for cell in column.text.levels)
        column = TableColumn(column.numbers, dates)
    codes = column.encode_labels().codes
    dated_rows = np.flatnonzero(codes >= 0)[::-1]
    first_codes = np.full(len(codes), -1)
    first_codes[first_rows[dated_rows]] = codes[dated_rows]
    is_change: BoolArray = (codes != first_codes[first_rows]) & (codes >= 0)
    return is_change


def _names_row_day(heading: str) -> bool:
    return bool(_ROW_DAY_KEY.fullmatch(normalise_heading(heading)))


def _may_give_day(heading: str, column: TableColumn) -> bool:
    cell = column.format_cell(0) if column.text is None else column.text.levels[0]
    has_dates = re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", cell) if column.text is None else is_date(cell)
    has_dates = has_dates or _WEEKDAY.fullmatch(cell)
    return bool(has_dates or _names_row_day(heading) or _OTHER_DAY_KEY.fullmatch(normalise_heading(heading)))


@frozen_dataclass
class DayResolver:
    """Decides which column's days are added to `times`. That column gets the role DATE, and no other keeps it."""

    rows: RowSet
    evid: IntArray
    times: FloatArray  # hours if they were clock times, otherwise the numbers as written

    @cached_property
    def first_rows(self) -> IntArray:
        return find_first_rows(self.rows, self.evid)

    @cached_property
    def origin_rows(self) -> IntArray:
        """As `first_rows`, but a clock whose first rows are at time 0, as at screening, starts at its dose at 0."""
        indices, origins = np.arange(len(self.times)), self.first_rows.copy()
        doses = np.flatnonzero(is_dose_event(self.evid) & (self.times == 0) & (self.times[self.first_rows] == 0))[::-1]
        origins[self.first_rows[doses]] = doses
        return np.minimum(origins[self.first_rows], indices)

    @cached_property
    def day_headings(self) -> list[str]:
        """The DATE column, then the columns without a role whose heading or cells suggest a day."""
        rows = self.rows
        others = [
            heading for heading in rows.list_unassigned_headings() if _may_give_day(heading, rows.columns[heading])
        ]
        return [rows.roles["DATE"], *others] if "DATE" in rows else others

    @property
    def _has_date_format(self) -> bool:
        """Whether the options or the heading give DATE the meaning that it has in NONMEM and Monolix."""
        rows, settings = self.rows, self.rows.settings
        return "DATE" in rows and bool(
            settings.conventions != "monro"
            or settings.date_order
            or normalise_heading(rows.roles["DATE"]) in DATE_ORDER_BY_HEADING
        )

    @property
    def _is_date_requested(self) -> bool:
        return self._has_date_format or "DATE" in map(find_role, self.rows.settings.columns)

    def resolve_clock_times(self) -> FloatArray:
        """Return the seconds that each row's day adds to its clock time; 0 if the clock times are elapsed."""
        rows, max_hours = self.rows, self.times.max()
        headings = [heading for heading in self.day_headings if self._find_changes(heading).any()]
        if "DATE" in rows and (not headings or self._is_date_requested or rows.roles["DATE"] in headings):
            headings = [rows.roles["DATE"]]
        else:
            headings = list(filter(_names_row_day, headings)) or (headings if max_hours <= 24 else [])
        if max_hours <= 24:
            self._validate_day_numbering(headings[0] if headings else None)
        if not headings:
            return np.zeros(len(rows))
        heading, is_monro = headings[0], rows.settings.conventions == "monro"
        is_assigned = heading == rows.roles.get("DATE")
        if (is_monro or not is_assigned) and max_hours >= 24 and self._is_elapsed_hours(heading):
            rows.roles.pop("DATE", None)
            return np.zeros(len(rows))
        is_row_day = is_assigned or (is_monro and _names_row_day(heading))
        if not is_row_day or (max_hours > 24 and not self._is_date_requested):
            self._reject_ambiguous_rows(self._find_changes(heading), heading)
        days = self._read_whole_days(heading)
        for other_heading in headings[1:]:
            shifts = self._read_whole_days(other_heading) - days
            self._reject_ambiguous_rows(shifts != shifts[self.first_rows], other_heading)
        return self._read_day_seconds(heading, self.times)

    def resolve_numbers(self, time_unit: str | None) -> FloatArray | None:
        """Return numeric times as seconds with the days added, or None if they are elapsed times."""
        rows, times, settings = self.rows, self.times, self.rows.settings
        if settings.conventions != "monro":
            return self._add_days(rows.roles["DATE"], times) if "DATE" in rows else None
        if not self.day_headings:
            return None
        date_heading = rows.roles.get("DATE")
        may_be_hours = time_unit in (None, "hours")
        for heading in self.day_headings if may_be_hours else ():
            is_row_day = heading == date_heading or _names_row_day(heading)
            if is_row_day and (hours := self._decode_times_of_day(heading)) is not None:
                return self._add_days(heading, hours)
        is_within_day = may_be_hours and times.min() >= 0 and times.max() <= 24
        is_requested = self._is_date_requested if is_within_day else self._has_date_format
        if date_heading and is_requested and not self._is_elapsed_hours(date_heading):
            return self._add_days(date_heading, times)
        for heading in self.day_headings if is_within_day else ():
            if heading == date_heading or self._may_complete_numbers(heading):
                is_change = find_date_changes(rows.columns[heading], self.origin_rows)
                if is_change.any() and not self._labels_elapsed_times(heading):
                    self._reject_ambiguous_rows(is_change, heading)
        if date_heading:
            text = "TIME is taken as elapsed time; NONMEM and Monolix would add the date"
            rows.add_note(self._find_changes(date_heading), "differences", "date", text)
            del rows.roles["DATE"]
        return None

    def _find_changes(self, heading: str) -> BoolArray:
        return find_date_changes(self.rows.columns[heading], self.first_rows)

    def _may_complete_numbers(self, heading: str) -> bool:
        """Return whether a column without a role could hold the days that numeric times omit."""
        has_one_clock = is_dose_event(self.evid).any() and self.rows.settings.unsorted_times != "reset"
        return bool(has_one_clock and (_names_row_day(heading) or self.times.min() > 1))

    def _decode_times_of_day(self, heading: str) -> FloatArray | None:
        """Return the hours of times that are hhmm, seconds or fractions of the day in `heading`, else None.

        Such numbers could also be elapsed times, so they are an error unless the options request the date.
        """
        times = self.times
        if times.min() < 0:
            return None
        if 100 <= times.max() <= 2400 and not ((times % 1 > 0) | (times % 100 >= 60)).any():
            meaning, hours = "hour and minute (hhmm)", times // 100 + times % 100 / 60
        elif 2400 < times.max() <= SECONDS_PER_DAY and not (times % 60).any() and times[self.first_rows].any():
            meaning, hours = "second", times / SECONDS_PER_HOUR
        elif times.max() < 1 and times[self.first_rows].any():
            meaning, hours = "fraction", np.round(times * SECONDS_PER_DAY) / SECONDS_PER_HOUR
        else:
            return None
        # Elapsed times start near 0 and advance with the dates.
        is_suspect = hours[self.first_rows] >= 1
        if not self._labels_elapsed_times(heading):
            is_suspect |= find_date_changes(self.rows.columns[heading], self.origin_rows)
        elif not is_suspect.all():
            return None
        if (np.abs(times / 24 + 0.5 - self.rows.columns[heading].numbers) <= 1).all():
            return None  # They are hours since the start of day 1.
        if heading != self.rows.roles.get("DATE") or not self._is_date_requested:
            self._reject_ambiguous_rows(is_suspect, heading, meaning)
        return hours if is_suspect.any() else None

    def _validate_day_numbering(self, day_heading: str | None) -> None:
        """Reject a change of week, month or cycle that the days in `day_heading` may not include."""
        rows = self.rows
        max_day = 0 if day_heading is None else rows.columns[day_heading].numbers.max()  # NaN for dates
        for heading in rows.list_unassigned_headings():
            if max_day <= _MAX_DAY_BY_KEY.get(normalise_heading(heading), -1):
                rows.reject_rows(
                    self._find_changes(heading),
                    heading,
                    "The clock times and days may restart with this column. If they do, add a DATE column. "
                    f"If they do not, give {format_option('drop', heading)}.",
                )

    def _count_elapsed_days(self, heading: str, origin_rows: IntArray) -> FloatArray:
        """Return the days since `origin_rows`. Invalid dates give NaN: they are an error only if they are used."""
        column = self.rows.columns[heading]
        filled = column.take(find_fill_rows(~column.is_empty(), [find_run_starts(self.first_rows)]))
        try:
            days = read_days(replace(self.rows, columns={heading: filled}), heading, self.first_rows)
        except DataError:
            return np.full(len(self.times), np.nan)
        return days - days[origin_rows]

    def _is_elapsed_hours(self, heading: str) -> bool:
        """Return whether the times span 24 hours or more, and on every row advance with the days of `heading`."""
        elapsed_days = self._count_elapsed_days(heading, self.first_rows)
        time_days = (self.times - self.times[self.first_rows]) / 24
        return bool((np.abs(time_days - elapsed_days) < 1).all() and ((time_days >= 1) & (elapsed_days >= 1)).any())

    def _labels_elapsed_times(self, heading: str) -> bool:
        """Return whether, in some unit, the times roughly advance with the days on most rows after the first day.

        A label may be a nominal day, or with hours the day on which a profile starts.
        """
        elapsed_days, start_times = self._count_elapsed_days(heading, self.origin_rows), self.times[self.origin_rows]
        is_later = elapsed_days >= 1
        for unit, unit_days in DAYS_PER_TIME_UNIT.items():
            time_days = (self.times - start_times) * unit_days
            is_close = np.abs(time_days - elapsed_days) < np.maximum(elapsed_days / 4, max(unit_days / 2, 1))
            if unit != "hours" and not is_close[~is_later].all():
                continue
            # A time of day also advances by less than a day, but does not start at 0.
            is_close &= time_days >= np.where(start_times == 0, 0.5, 1)
            # Otherwise the hours 8 and 9 on consecutive dates would be accepted as a count of days.
            has_origin = unit == "hours" or start_times.min() in (0, 1)
            if has_origin and 2 * (is_close & is_later).sum() > is_later.sum():
                return True
        return False

    def _reject_ambiguous_rows(self, mask: BoolArray, heading: str, meaning: str = "hour") -> None:
        time_heading = self.rows.roles["TIME"]
        self.rows.reject_rows(
            mask,
            heading,
            f"{time_heading} may be the {meaning} of that day, or the time elapsed. For the first, give "
            f"{format_mapping('DATE', heading)}; for the second, {format_option('drop', heading)}.",
        )

    def _read_whole_days(self, heading: str) -> FloatArray:
        rows = self.rows
        days = read_days(rows, heading, self.first_rows)
        # A spreadsheet's serial number may include the time of day, but 10.12 is a date whose zeros were lost.
        remedy = "It is neither a whole number of days nor a date. Write dates as 2024-01-31."
        rows.reject_rows((days % 1 > 0) & (days < 32), heading, remedy)
        if heading != rows.roles.get("DATE") and not (days == 0).any():
            rows.reject_rows(
                np.sign(days) != np.sign(days[self.first_rows]),
                heading,
                "There is no day 0, so day 1 may follow day -1, as in CDISC. If it does, add 1 to the negative days. "
                f"If not, give {format_mapping('DATE', heading)}.",
            )
        return np.floor(days)

    def _add_days(self, heading: str, hours: FloatArray) -> FloatArray:
        return self._read_day_seconds(heading, hours) + hours * SECONDS_PER_HOUR

    def _read_day_seconds(self, heading: str, hours: FloatArray) -> FloatArray:
        """Return the start of each row's day in `heading`, whose time of day is `hours`."""
        days = self._read_whole_days(heading)
        # Local midnight, once converted to UTC, is on the previous date in summer but not in winter.
        date_hours = map_text_cells(self.rows.columns[heading], lambda cell: split_timestamp(cell, is_local=True)[1])
        date_hours = np.nan_to_num(date_hours / SECONDS_PER_HOUR)
        is_shifted = (date_hours != date_hours[self.first_rows]) & (np.abs(date_hours - hours) > 1 / 60)
        remedy = f"Its time of day differs from {self.rows.roles['TIME']}. Write local dates as 2024-01-31."
        self.rows.reject_rows(is_shifted, heading, remedy)
        self.rows.roles["DATE"] = heading
        return days * SECONDS_PER_DAY
