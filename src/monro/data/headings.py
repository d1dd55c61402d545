"""Matching of column headings to reserved names (roles)."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from monro.data.options import ReadSettings, format_mapping, format_option
from monro.errors import DataError
from monro.formatting import escape_unprintable
from monro.keywords import find_nearest_name, format_suggestion

REGIMEN_SOURCE = "the regimen"  # `Dataset.source` of a design that has no file
LLOQ_HEADING = "lloq="  # The column in which `lloq=` records each sample's limit of quantification
# On a sample that was inserted into a design, the time of the row that supplies its covariates. NaN on other rows.
SOURCE_TIME_HEADING = "<source time>"
# Reserved name -> its meaning and its synonyms.
RESERVED_COLUMNS: dict[str, tuple[str, tuple[str, ...]]] = {
    "ID": ("subject", ("SUBJECT", "SUBJ", "SUBJID", "USUBJID", "SUBJECTID", "PATIENT", "PATIENTID")),
    "TIME": ("time", ("T", "DATETIME")),
    "DATE": ("date", ("DAT1", "DAT2", "DAT3")),
    "DV": ("observation", ("Y", "CONC", "CONCENTRATION", "OBS", "OBSERVATION")),
    "EVID": ("kind of event", ("EVENTID",)),
    "MDV": ("observation left out", ("IGNOREDOBSERVATION",)),
    "IGNOREDLINE": ("row left out", ()),
    "AMT": ("dose amount", ("AMOUNT",)),
    "RATE": ("infusion rate", ("INFUSIONRATE",)),
    "DUR": ("infusion duration", ("TINF", "INFUSIONDURATION")),
    "II": ("dosing interval", ("INTERDOSEINTERVAL",)),
    "ADDL": ("additional doses", ("ADDITIONALDOSES",)),
    "SS": ("steady state", ("STEADYSTATE",)),
    "CMT": ("compartment", ("COMPARTMENT",)),
    "ADM": ("route", ("ADMID", "ADMINISTRATIONID")),
    "DVID": ("endpoint", ("YTYPE", "OBSID", "OBSERVATIONID")),
    "CENS": ("censoring", ("CENSORING",)),
    "LIMIT": ("other end of a censored interval", ()),
}
DATE_ORDER_BY_HEADING = {"DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}

UNSUPPORTED_COLUMNS = (
    "PCMT",
    "CALL",
    "CONT",
    "REPL_",
    "RAW_",
    "MRG_",
    "RPT_",
    *(f"XVID{n}" for n in range(1, 6)),
)

_ROLE_BY_SYNONYM = {synonym: role for role, (_, synonyms) in RESERVED_COLUMNS.items() for synonym in synonyms}
_UNIT_SUFFIX = re.compile(r"[(\[][^(\[]*[)\]]$")
_TIME_UNIT_PATTERNS = {
    "seconds": "s|secs?|seconds?",
    "minutes": "mn|mins?|minut[eio][sn]?",
    "hours": "h|hrs?|hours?|std|stunden?|heures?|horas?",
    "days": "d|days?|tage|jours?",
    "weeks": "w|wks?|weeks?",
    "months": "months?",
    "years": "yrs?|years?",
}
DAYS_PER_TIME_UNIT = dict(zip(_TIME_UNIT_PATTERNS, (1 / 86_400, 1 / 1440, 1 / 24, 1, 7, 30.4375, 365.25), strict=True))
# A name and a unit without brackets: TINF_min, "Time, h" or "Infusion duration in minutes".
_NAME_AND_UNIT = re.compile(r"(.+?)(?:[\s_]in)?[\s_,.-]+([^\s_,.-]+)", re.IGNORECASE)
# Keys of `columns` that can only be meant as a reserved name, and covariates that resemble one.
_ROLE_BY_DESCRIPTION = {"DURATION": "DUR", "INTERVAL": "II", "ENDPOINT": "DVID", "CENSORED": "CENS"}
_COVARIATES_LIKE_ROLES = ("RACE", "CENT", "MAD", "MAT", "DATA", "EVENT")


def normalise_heading(heading: str) -> str:
    """Return the key of `heading`: upper case, without spacing or a unit suffix. "Time (h)" gives TIME."""
    return re.sub(r"[\s_.-]", "", _UNIT_SUFFIX.sub("", heading.strip())).upper()


def extract_unit(text: str) -> str:
    """Return the part of a heading or of a cell in a units row that may be a unit: "Rate (mg per h)" gives "mg/h"."""
    if match := _UNIT_SUFFIX.search(text := text.strip()):
        return match[0][1:-1].replace(" per ", "/")
    if (match := _NAME_AND_UNIT.fullmatch(text)) and find_role(match[1]):
        return match[2]
    return "" if re.fullmatch("[DSW]", text) else text.replace(" per ", "/")  # A capital is a variable's name.


def match_time_unit(unit: str) -> str | None:
    """Return the key in `DAYS_PER_TIME_UNIT` of a unit such as "hr", or None if it is not a unit of time."""
    key = unit.lower().strip(" .")
    return next((name for name, pattern in _TIME_UNIT_PATTERNS.items() if re.fullmatch(pattern, key)), None)


def find_role(name: str) -> str | None:
    """Return the reserved name of which `name` is a spelling or a synonym."""
    key = normalise_heading(name)
    return key if key in RESERVED_COLUMNS else _ROLE_BY_SYNONYM.get(key)


def _find_role_before_unit(heading: str) -> str | None:
    """Return the role of a heading that ends in a unit of time without brackets, such as TINF_min or RATE mg/h."""
    match = _NAME_AND_UNIT.fullmatch(heading)
    if not match or len(match[1]) == 1 or not match_time_unit(match[2].rpartition("/")[2]):  # T_MIN is a minimum.
        return None
    return role if (role := find_role(match[1])) in (("RATE",) if "/" in match[2] else ("TIME", "DUR", "II")) else None


def collect_header_keys(settings: ReadSettings) -> frozenset[str]:
    """Return the heading keys that identify a header row."""
    names = [*RESERVED_COLUMNS, *_ROLE_BY_SYNONYM, "DOSE", *settings.columns.values(), *settings.names]
    return frozenset(map(normalise_heading, names))


def collect_label_keys(settings: ReadSettings) -> set[str]:
    """Return the keys of the headings that may be the ID or the DATE column, in which 1.10 is not 1.1."""
    roles = ("ID", "DATE")
    mapped = (normalise_heading(heading) for name, heading in settings.columns.items() if find_role(name) in roles)
    return {*roles, *(synonym for role in roles for synonym in RESERVED_COLUMNS[role][1]), *mapped}


def find_heading(name: str, headings: Collection[str], source: str) -> str:
    """Return the heading that matches `name` exactly, else ignoring case, else by key. It must be unique."""
    if name in headings:
        return name
    matches = [heading for heading in headings if heading.casefold() == name.casefold()]
    matches = matches or [heading for heading in headings if normalise_heading(heading) == normalise_heading(name)]
    if len(matches) != 1:
        raise build_heading_error(name, matches, headings, source)
    return matches[0]


def resolve_heading(name: str, headings: Collection[str], roles: Mapping[str, str], source: str) -> str:
    """Return the heading to which `name` is assigned in `roles`, else the result of `find_heading`."""
    return roles.get(name.upper()) or find_heading(name, headings, source)


def build_heading_error(name: str, matches: Collection[str], headings: Collection[str], source: str) -> DataError:
    """Return the error for a column `name` that has no match, or several `matches`, among `headings`."""
    problem = (
        f"more than one column could be {name}: {', '.join(matches)}"
        if matches
        else f"there is no column {name}.{format_suggestion(name, headings)} The columns are {', '.join(headings)}"
    )
    remedy = f"Correct the header, or map the column: {format_mapping(name, 'HEADING')}."
    if source == REGIMEN_SOURCE:
        remedy = f"Give its value: --covariate {name}=VALUE ({name}=VALUE)."
    return DataError(escape_unprintable(f"{source}: {problem}. {remedy}"))


def _is_misspelling(key: str, valid_key: str) -> bool:
    """Return whether `key` transposes the letters of `valid_key`, or differs from it in about one letter of five."""
    if len(key) == len(valid_key):
        return sorted(key) == sorted(valid_key) or (len(key) > 3 and sum(map(str.__ne__, key, valid_key)) == 1)
    # Covariates are commonly named by a prefix or a number, as are NTIME, LDV and AMT2.
    is_derived = (key[1:] == valid_key and key[0] != key[1]) or key.rstrip("0123456789") == valid_key
    return not is_derived and key != valid_key[1:] and find_nearest_name(key, [valid_key], 0.8) is not None


def _reject_misspelt_role(name: str, heading: str, valid_keys: Collection[str]) -> None:
    """Raise DataError if `name`, which the user gave to a column, is a misspelling of one of `valid_keys`."""
    key = normalise_heading(name)
    if find_role(name) or key in _COVARIATES_LIKE_ROLES:
        return
    matches = (x for x in valid_keys if _is_misspelling(key, x) or _ROLE_BY_DESCRIPTION.get(key) == x)
    if nearest := next(matches, None):
        raise DataError(
            escape_unprintable(
                f"There is no column role {name!r}. Did you mean {nearest!r}? If {name} is a covariate of the model, "
                f"also give {format_option('drop', heading)}."
            )
        )


def reject_misspelt_names(names: Iterable[str], roles: Collection[str]) -> None:
    """Raise DataError if one of `names` is a misspelling of a role that is not among the assigned `roles`."""
    # Too many covariates, such as SSD, resemble a name of two letters.
    unassigned_roles = [role for role in RESERVED_COLUMNS if role not in roles and len(role) > 2]
    for name in names:
        _reject_misspelt_role(name, name, unassigned_roles)


def assign_roles(headings: Collection[str], settings: ReadSettings, source: str) -> dict[str, str]:
    """Return role -> heading. In order of precedence: `settings.columns`, the reserved name, a synonym."""
    dropped = {find_heading(name, headings, source) for name in settings.drop}
    roles: dict[str, str] = {}
    for name, requested_heading in settings.columns.items():
        if (heading := find_heading(requested_heading, headings, source)) not in dropped:
            _reject_misspelt_role(name, heading, [*RESERVED_COLUMNS, *_ROLE_BY_SYNONYM])
        if roles.setdefault(role := find_role(name) or name, heading) != heading:
            raise build_heading_error(role, [roles[role], heading], headings, source)
    excluded = {*roles.values(), *dropped}
    candidates = {heading: normalise_heading(heading) for heading in headings if heading not in excluded}
    for role, (_, synonyms) in RESERVED_COLUMNS.items():
        if role in roles or (role == "DUR" and settings.conventions == "nonmem"):
            continue
        matches = [heading for heading in candidates if heading.upper() == role]
        matches = matches or [heading for heading, key in candidates.items() if key == role]
        matches = matches or [heading for heading, key in candidates.items() if key in synonyms]
        matches = matches or [heading for heading in candidates if _find_role_before_unit(heading) == role]
        if len(matches) > 1:
            raise build_heading_error(role, matches, headings, source)
        if matches:
            roles[role] = matches[0]
    return roles
