"""The state of a live trial, rebuilt from the entries of its record and verified against them."""

from __future__ import annotations

import json
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from monro.allocation.baseline import BaselineValues
from monro.allocation.design import Design
from monro.allocation.event_history import create_history, parse_entry_time, parse_event
from monro.allocation.history import parse_outcome
from monro.allocation.record import (
    LogEntry,
    RecordHeader,
    RecordTransaction,
    draw_slot_uniforms,
    extend_digest,
    format_current_time,
    make_corruption_error,
)
from monro.errors import InputError
from monro.formatting import format_count
from monro.storage.schema import JsonObject

# Replayed probabilities may differ from stored ones by this much, as rounding differs between processors.
_PROBABILITY_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Assignment:
    """One patient's assignment in a live trial.

    Attributes
    ----------
    patient
        The patient's ID.
    slot
        The position in the order of enrolment, from 1.
    arm
        The name of the assigned arm.
    chances
        The allocation probability of each arm for this patient.
    time
        The time of enrolment, in ISO 8601 and UTC.
    outcome
        The recorded outcome after any corrections, or None.
    repeated
        Whether the call that returned this repeated an earlier one, and so changed nothing.
    withdrawal_reason
        The reason why the patient withdrew, or None.
    baseline
        The patient's level or number for each factor and covariate of the design.
    entry_time
        For time-to-event outcomes, the time of enrolment that was given.
    event
        For time-to-event outcomes, whether `outcome` ended with the event; None if there is no outcome.
    """

    patient: str
    slot: int
    arm: str
    chances: tuple[float, ...]
    time: str
    outcome: float | None = None
    repeated: bool = False
    withdrawal_reason: str | None = None
    baseline: dict[str, str | float] = field(default_factory=dict, hash=False)
    entry_time: float | None = None
    event: bool | None = None


@dataclass(frozen=True)
class AuditEntry:
    """One entry in the log of a live trial.

    Attributes
    ----------
    number
        The position in the log, from 1.
    time
        The time of the entry, in ISO 8601 and UTC.
    kind
        The action, such as `"enrol"`, `"outcome"`, `"correction"` or `"withdrawal"`.
    patient
        The patient's ID; empty if the entry concerns no single patient.
    arm
        The assigned arm of an enrolment, or None.
    outcome
        The outcome that was recorded, or that a correction set. None if a correction removed it.
    previous_outcome
        The outcome that a correction replaced, or None.
    reason
        The reason for a correction or a withdrawal, or None.
    details
        Any further values of the entry, by name.
    """

    number: int
    time: str
    kind: str
    patient: str
    arm: str | None
    outcome: float | None
    previous_outcome: float | None
    reason: str | None
    details: JsonObject = field(hash=False)


@dataclass(frozen=True)
class Verification:
    """The result of a successful replay of a trial record.

    Attributes
    ----------
    assignments
        The number of assignments.
    outcomes
        The number of patients who have an outcome.
    digest
        The SHA-256 digest of the record's hash chain. Store it elsewhere to detect a later rewrite.
    corrections
        The number of corrections.
    withdrawals
        The number of withdrawals.
    """

    assignments: int
    outcomes: int
    digest: str
    corrections: int = 0
    withdrawals: int = 0

    def __str__(self) -> str:
        counts = [format_count(self.assignments, "assignment"), format_count(self.outcomes, "outcome")]
        amendment_counts = {"correction": self.corrections, "withdrawal": self.withdrawals}
        counts += [format_count(count, noun) for noun, count in amendment_counts.items() if count]
        return (
            "Every assignment follows from the design, the seed and the sequence of outcomes: "
            f"{', '.join(counts)}.\nDigest: {self.digest}"
        )


def _normalise_patient_id(patient_id: str) -> str:
    return unicodedata.normalize("NFKC", patient_id).casefold()


class VerifiedEventLog:
    """The entries read from a record so far, each verified against the hash chain and against the rule."""

    def __init__(self, path: Path, header: RecordHeader) -> None:
        self.path, self.seed, self.digest = path, header.seed, extend_digest("", header)
        try:
            self.design = Design.from_dict(json.loads(header.design_json))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise make_corruption_error(path, f"its design cannot be read ({error})") from error
        self.history = create_history(self.design, is_live=True)
        self.assignments: dict[str, Assignment] = {}  # By normalised patient ID.
        self.entries: list[AuditEntry] = []
        self._unverified_assignments: list[Assignment] = []

    def make_entry(self, kind: str, patient_id: str, slot: int, **fields: Any) -> LogEntry:
        """Return the entry that would follow the last one. `fields` are the optional fields of `LogEntry`."""
        return LogEntry(len(self.entries) + 1, format_current_time(), kind, patient_id, slot, **fields)

    def read_new_entries(self, transaction: RecordTransaction) -> None:
        for entry, digest in transaction.read_entries(len(self.entries)):
            if entry.kind == "correction":
                # Earlier assignments were made from the uncorrected outcome.
                self._verify_assignments()
            try:
                if digest != extend_digest(self.digest, entry):
                    raise ValueError
                audit_entry = self._describe_entry(entry)
                self._apply_entry(entry)
            except (LookupError, TypeError, ValueError):
                raise make_corruption_error(
                    self.path, f"event {len(self.entries) + 1} is not as it was written"
                ) from None
            self.entries.append(audit_entry)
            self.digest = digest
        if self.digest != transaction.digest:
            raise make_corruption_error(
                self.path, f"the log that follows event {len(self.entries)} is missing, or the design has changed"
            )
        self._verify_assignments()

    def _verify_assignments(self) -> None:
        if not self._unverified_assignments:
            return
        history = self.history
        replayed_arms = history.draw_arms(history.enrolled_count)
        for assignment in self._unverified_assignments:
            index = assignment.slot - 1
            max_difference = abs(history.probabilities[index] - assignment.chances).max()
            if replayed_arms[index] != history.arms[index] or not max_difference < _PROBABILITY_TOLERANCE:
                raise make_corruption_error(
                    self.path, f"the rule does not give slot {assignment.slot} the recorded arm and probabilities"
                )
        self._unverified_assignments.clear()

    def _describe_entry(self, entry: LogEntry) -> AuditEntry:
        is_correction = entry.kind == "correction"
        return AuditEntry(
            number=entry.number,
            time=entry.time,
            kind=entry.kind,
            patient=entry.patient,
            arm=entry.arm,
            outcome=entry.outcome,
            previous_outcome=self.assignments[_normalise_patient_id(entry.patient)].outcome if is_correction else None,
            reason=entry.reason,
            details=json.loads(entry.details_json or "{}"),
        )

    def _apply_entry(self, entry: LogEntry) -> None:
        """Raises LookupError, TypeError or ValueError for an entry that no valid action appends."""
        key, details = _normalise_patient_id(entry.patient), dict(json.loads(entry.details_json or "{}"))
        event = None if entry.outcome is None else parse_event(self.design, details.get("event"), entry.patient)
        match entry.kind:
            case "enrol" if key not in self.assignments:
                self._unverified_assignments.append(self._apply_enrolment(entry, details))
            case "outcome" if self.assignments[key].outcome is None:
                outcome = parse_outcome(self.design, entry.outcome, entry.patient)
                self.assignments[key] = replace(self.assignments[key], outcome=outcome, event=event)
                self.history.add_outcome(self.assignments[key].slot - 1, outcome, event)
            case "correction" if entry.reason:
                corrected = None if entry.outcome is None else parse_outcome(self.design, entry.outcome, entry.patient)
                self.assignments[key] = replace(self.assignments[key], outcome=corrected, event=event)
                self.history.correct_outcome(self.assignments[key].slot - 1, corrected, event)
            case "withdrawal" if entry.reason:
                self.assignments[key] = replace(self.assignments[key], withdrawal_reason=entry.reason)
            case _:
                raise ValueError

    def prepare_patient(self, patient_id: str, baseline: BaselineValues | None, entry_time: object) -> JsonObject:
        """Validate the next patient's values and pass them to the history. Returns the details of the log entry."""
        values = self.design.baseline.parse_values(baseline, repr(patient_id))
        time = parse_entry_time(self.history, entry_time, repr(patient_id))
        self.history.prepare_patient(values, time)
        details = {"baseline": self.design.baseline.decode_values(values) or None, "entry_time": time}
        return {name: value for name, value in details.items() if value is not None}

    def _apply_enrolment(self, entry: LogEntry, details: JsonObject) -> Assignment:
        details = self.prepare_patient(entry.patient, details.get("baseline"), details.get("entry_time"))
        history, arm = self.history, entry.arm or ""
        probabilities = np.array(json.loads(entry.probabilities_json or ""), float).reshape(self.design.arm_count)
        history.uniform_draws[history.enrolled_count] = draw_slot_uniforms(self.seed, history.enrolled_count + 1)
        history.add_assignment(self.design.arm_names.index(arm))
        assignment = Assignment(
            entry.patient, history.enrolled_count, arm, tuple(probabilities.tolist()), entry.time, **details
        )
        self.assignments[_normalise_patient_id(entry.patient)] = assignment
        return assignment

    def find_assignment(self, patient_id: str) -> Assignment | None:
        assignment = self.assignments.get(_normalise_patient_id(patient_id))
        if assignment and assignment.patient != patient_id:
            raise InputError(
                f"The ID {patient_id!r} differs from the enrolled {assignment.patient!r} only in letter case or "
                "Unicode form. For the same patient use that spelling; for another, choose a different ID."
            )
        return assignment

    def get_assignment(self, patient_id: str) -> Assignment:
        assignment = self.find_assignment(patient_id)
        if assignment is None:
            raise InputError(f"No patient {patient_id!r} is enrolled in {self.path.name}. Check the ID.")
        return assignment
