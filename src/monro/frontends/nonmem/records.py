"""A control stream's text as records, each with its numbered lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from monro.errors import ModelError
from monro.formatting import escape_unprintable, format_quoted
from monro.frontends.nonmem.limits import MAX_PROBLEM_COUNT
from monro.keywords import find_nearest_name, format_suggestion

CODE_RECORDS = ("PK", "ERROR", "DES", "PRED", "MIX", "INFN")
PRIOR_RECORDS = ("THETAP", "THETAPV", "OMEGAP", "OMEGAPD", "SIGMAP", "SIGMAPD")
# Records that affect only NONMEM's memory, search or listing.
TUNING_RECORDS = ("SIZES", "TOL", "WARNINGS", "DEFAULT", "ANNEAL", "SCATTERPLOT", "FORMAT", "INDEX", "ETAS", "PHIS")
_SUPPORTED_RECORDS = (
    *("PROBLEM", "INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED", "THETA", "OMEGA", "SIGMA", "PRIOR", "LEVEL"),
    *("ESTIMATION", "COVARIANCE", "SIMULATION", "TABLE", "MSFI", "CONTR"),
)
_REFUSED_RECORDS = {
    "AES": "Solve the algebraic equations explicitly in $DES.",
    "AESINITIAL": "Solve the algebraic equations explicitly in $DES.",
    "BIND": "Remove it: at additional and lagged doses, the data items have NONMEM's default values.",
    "CHAIN": "Remove it, and give the initial values in $THETA, $OMEGA and $SIGMA.",
    "DESIGN": "Remove it. `monro power` evaluates a design by simulation.",
    "NONPARAMETRIC": "Remove it to run the parametric steps.",
    "OMIT": "Remove it.",
    "SUPER": "Remove it, and run each repetition separately.",
    "THETAI": "Give the initial values on the scale of THETA.",
    "THETAR": "Remove it, and transform the reported estimates.",
    **dict.fromkeys(("RCOV", "RCOVI"), "Give the prior's covariance matrix in $THETAPV."),
    **dict.fromkeys(("OLKJDF", "OVARF", "SLKJDF", "SVARF", "TTDF"), "Remove it: it is for Bayesian sampling."),
}
_NAMES = {name: name for name in (*_SUPPORTED_RECORDS, *CODE_RECORDS, *TUNING_RECORDS, *PRIOR_RECORDS)}
_NAMES |= {name: name for name in _REFUSED_RECORDS}
_NAMES |= {"INFILE": "DATA", "ESTM": "ESTIMATION", "COVR": "COVARIANCE", "SIML": "SIMULATION", "THTA": "THETA"}
_NAMES |= {"SUBS": "SUBROUTINES", "THI": "THETAI", "THR": "THETAR"}
_MIN_ABBREVIATION_LENGTH = 3
_MIN_MISSPELLING_SIMILARITY = 0.7

_RECORD_START = re.compile(r"\s*\$\s*([A-Za-z]*)(.*)")
_BEFORE_COMMENT = re.compile(r"""(?:[^;'"]+|'[^']*'|"[^"]*"|['"])*+""")


@dataclass(frozen=True)
class Line:
    """A line of a control stream. `text` is without the record's name and the comment."""

    path: str
    number: int
    text: str
    comment: str = ""

    @property
    def location(self) -> str:
        return escape_unprintable(f"{self.path}, line {self.number}")

    def build_error(self, message: str) -> ModelError:
        return ModelError(f"{self.location}: {escape_unprintable(message)}")


@dataclass(frozen=True)
class Record:
    """A record, by its full name without the dollar sign."""

    name: str
    lines: tuple[Line, ...]

    @property
    def line(self) -> Line:
        return self.lines[0]


def select_records(records: Iterable[Record], *names: str) -> list[Record]:
    return [record for record in records if record.name in names]


def split_problems(text: str, path: str, notes: list[str]) -> list[list[Record]]:
    """Return the records of each problem. What is corrected or has no effect is appended to `notes`."""
    groups: list[tuple[str, list[Line]]] = []
    for number, content in enumerate(text.lstrip("\ufeff").rstrip("\x1a").split("\n"), 1):
        if start := _RECORD_START.match(content):
            groups.append((_resolve_record_name(start[1].upper(), Line(path, number, content), notes), []))
            content = start[2]
        code = _strip_comment(content, groups[-1][0] if groups else "")
        line = Line(path, number, code.strip(), content[len(code) + 1 :].strip())
        if groups:
            groups[-1][1].append(line)
        elif line.text:
            notes.append(f"{line.location}: the text before the first record is ignored.")
    if not groups:
        raise Line(path, 1, "").build_error("There is no record such as $PROBLEM. Give a NONMEM control stream.")
    return _group_by_problem([Record(name, tuple(lines)) for name, lines in groups])


def _strip_comment(content: str, record_name: str) -> str:
    if record_name in ("DATA", "TABLE") and (match := _BEFORE_COMMENT.match(content)):  # A path may be quoted.
        return match[0]
    return content.partition(";")[0]


def _group_by_problem(records: Sequence[Record]) -> list[list[Record]]:
    problems: list[list[Record]] = [[]]
    has_title = False
    for record in records:
        if record.name == "PROBLEM" and has_title:
            problems.append([])
        if len(problems) > MAX_PROBLEM_COUNT:
            raise record.line.build_error(f"The limit is {MAX_PROBLEM_COUNT} problems. Split the file.")
        has_title |= record.name == "PROBLEM"
        problems[-1].append(record)
    return problems


def _resolve_record_name(spelling: str, line: Line, notes: list[str]) -> str:
    # The first match is the common record: $THE is $THETA, and $INF is $INFN.
    matches = [name for name in _NAMES if len(spelling) >= _MIN_ABBREVIATION_LENGTH and name.startswith(spelling)]
    if (name := _NAMES.get(spelling if spelling in _NAMES else next(iter(matches), ""))) is None:
        name = _correct_record_name(spelling, line)
        notes.append(f"{line.location}: ${spelling} is read as ${name}.")
    if name in _REFUSED_RECORDS:
        raise line.build_error(f"${name} is not supported. {_REFUSED_RECORDS[name]}")
    return name


def _correct_record_name(spelling: str, line: Line) -> str:
    """Return the record whose name starts like `spelling`, as $ESTIMATE does, or else is most similar to it."""
    lengths = {name: sum(spelling.startswith(name[: k + 1]) for k in range(len(name))) for name in _NAMES}
    name: str | None = max(lengths, key=lengths.__getitem__)
    if max(lengths.values()) < _MIN_ABBREVIATION_LENGTH:
        name = find_nearest_name(spelling, _NAMES, _MIN_MISSPELLING_SIMILARITY)
    if name is None:
        remedy = format_suggestion(spelling, _NAMES) or " Correct its name, or remove it."
        raise line.build_error(f"There is no record {format_quoted('$' + spelling)}.{remedy}")
    return _NAMES[name]
