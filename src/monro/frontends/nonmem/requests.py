"""What a problem asks for: $ESTIMATION, $COVARIANCE, $SIMULATION and $TABLE."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from monro.formatting import format_quoted
from monro.frontends.nonmem.options import (
    Option,
    OptionNames,
    Token,
    expand_number_list,
    group_options,
    parse_options,
    reject_options,
    split_tokens,
    validate_option,
)
from monro.frontends.nonmem.records import Line, Record

# Options that only tune NONMEM's search or its listing.
_TUNING_FLAGS = """
    NOABORT ABORT NOHABORT NOCENTERING NOETABARCHECK ETABARCHECK NOFO FO NUMERICAL NONUMERICAL SLOW NOSLOW FAST SORT
    NOSORT REPEAT NOREPEAT REPEAT1 NOREPEAT1 REPEAT2 NOREPEAT2 THETABOUNDTEST NOTHETABOUNDTEST|NOTBT OMEGABOUNDTEST
    NOOMEGABOUNDTEST|NOOBT SIGMABOUNDTEST NOSIGMABOUNDTEST|NOSBT
"""
_TUNING_VALUES = """
    PRINT SIGDIGITS|NSIGDIGITS SIGL SIGLO ATOL AUTO CALPHA CINTERVAL CITER|CNSAMP CONSTRAIN CTYPE DERCONT DF DFS ETADER
    ETASTYPE FNLETA FPARAFILE GRD GRDQ IACCEPT IACCEPTL IKAPPA ISAMPLE ISAMPEND ISAMPLE_M1 ISAMPLE_M1A ISAMPLE_M1B
    ISAMPLE_M2 ISAMPLE_M3 ISCALE_MAX ISCALE_MIN KAPPA KNUTHSUMOFF LEVCENTER LEVWT MADAPT MAPCOV MAPINTER MAPITER
    MAPITERS MASSRESET MCETA MUM NBURN NITER|NSAMPLE NONINFETA NOSUB NUMDER OACCEPT OPTMAP OSAMPLE_M1 OSAMPLE_M2 PACCEPT
    PARAFILE PARAFPRINT PSAMPLE_M1 PSAMPLE_M2 PSAMPLE_M3 PSCALE_MAX PSCALE_MIN RANMETHOD SADDLE_HESS SADDLE_RESET
    CLOCKSEED STDOBJ THIN ETASAMPLES EVALSHRINK
"""
_TUNING_NAMES = {item.split("|")[0] for item in f"{_TUNING_FLAGS} {_TUNING_VALUES}".split()}
_REFUSED_ESTIMATION_OPTIONS = {
    **dict.fromkeys(("CENTERING", "STIELTJES", "GRID", "ZERO"), "Remove it; METHOD=IMP gives the exact likelihood."),
    **dict.fromkeys(("BOOTDATA", "BIONLY", "PRIORC"), "Remove it."),
}
_ESTIMATION_OPTIONS = OptionNames(
    "INTERACTION NOINTERACTION LAPLACIAN|LAPLACE NOLAPLACIAN|NOLAPLACE POSTHOC NOPOSTHOC LIKELIHOOD PREDICTION "
    f"-2LOGLIKELIHOOD|-2LLIKELIHOOD OMITTED LNTWOPI OLNTWOPI CENTERING STIELTJES PRIORC CONDITIONAL {_TUNING_FLAGS}",
    "METHOD MAXEVALS|MAXEVALUATIONS EONLY MSFO|MSFOUT FILE FORMAT|DELIM ORDER NOLABEL NOTITLE NOCOV NOPRIOR PHITYPE "
    f"SEED GRID ZERO BOOTDATA BIONLY {_TUNING_VALUES}",
)
_METHODS = OptionNames("ZERO|0 CONDITIONAL|1 IMP|IMPORTANCE IMPMAP SAEM ITS DIRECT BAYES NUTS CHAIN HYBRID")
_OPPOSITE_OPTIONS = (
    ("INTERACTION", "NOINTERACTION"),
    ("LAPLACIAN", "NOLAPLACIAN"),
    ("POSTHOC", "NOPOSTHOC"),
    ("LIKELIHOOD", "-2LOGLIKELIHOOD", "PREDICTION"),
)
_COVARIANCE_OPTIONS = OptionNames(
    "UNCONDITIONAL CONDITIONAL OMITTED COMPRESS SPECIAL SLOW NOSLOW FAST NOFCOV RESUME",
    "MATRIX PRINT TOL ATOL SIGL SIGLO PARAFILE PARAFPRINT THBND CHOLROFF KNUTHSUMOFF POSDEF FPOSDEF PFCOND PRECOND "
    "PRECONDS PRETYPE FILE FORMAT SIRSAMPLE SIRNITER SIRCENTER SIRDF SIRPRINT SIRTHBND IACCEPT IACCEPTL RANMETHOD SEED",
)
_SIMULATION_OPTIONS = OptionNames(
    "ONLYSIMULATION OMITTED PREDICTION NOPREDICTION REQUESTFIRST REQUESTSECOND REWIND NOREWIND SUPRESET NOSUPRESET "
    "REPLACE NOREPLACE",
    "SUBPROBLEMS|SUBPROBS|NSUBPROBLEMS|NSUBS TRUE BOOTSTRAP STRAT STRATF RANMETHOD PARAFILE CLOCKSEED TTDF SOURCE_EPS",
)
_TABLE_OPTIONS = OptionNames(
    "NOPRINT PRINT NOHEADER ONEHEADER ONEHEADERALL|ONEHEADERPERFILE NOTITLE NOLABEL FIRSTONLY|FIRSTRECORDONLY|"
    "FIRSTRECONLY LASTONLY FIRSTLASTONLY NOFORWARD FORWARD NOAPPEND APPEND WRESCHOL UNCONDITIONAL CONDITIONAL OMITTED "
    "BY EXCLUDE_BY",
    "FILE FORMAT LFORMAT RFORMAT IDFORMAT NOSUB PARAFILE ESAMPLE SEED CLOCKSEED RANMETHOD VARCALC FIXEDETAS NPDTYPE "
    "INTERPTYPE",
)


@dataclass(frozen=True)
class EstimationStep:
    """A $ESTIMATION record, with the options that carry over from the earlier ones."""

    method: str  # As for `fit`: "fo", "foce", "focei", "laplace", or "auto" for the EM methods.
    nonmem_method: str  # "ZERO", "CONDITIONAL", "IMP", "IMPMAP", "SAEM", "ITS" or "DIRECT"
    has_interaction: bool
    is_evaluation: bool  # MAXEVAL=0, or EONLY=1
    options: Mapping[str, str]  # Full name -> value, or "" for a flag.
    line: Line


@dataclass(frozen=True)
class CovarianceRequest:
    matrix: Literal["sandwich", "R", "S"]
    options: Mapping[str, str]
    line: Line


@dataclass(frozen=True)
class RandomSource:
    seed: int
    distribution: Literal["NORMAL", "UNIFORM"]


@dataclass(frozen=True)
class SimulationRequest:
    sources: tuple[RandomSource, ...]  # The first is for ETA and EPS.
    subproblem_count: int
    options: Mapping[str, str]  # Such as ONLYSIMULATION, TRUE and NOPREDICTION.
    line: Line


@dataclass(frozen=True)
class TableRequest:
    """`items` has (name, heading) pairs, with ETAs as ETA1 and so on, and without the items that APPEND adds."""

    items: tuple[tuple[str, str], ...]
    sort_items: tuple[str, ...]  # BY
    exclusion_items: tuple[str, ...]  # EXCLUDE_BY
    options: Mapping[str, str]  # FILE is as written: the writer must confine it to the output directory.
    line: Line


def _map_values(options: Sequence[Option]) -> dict[str, str]:
    return {option.name: option.value or "" for option in options}


def _note_tuning_options(record: Record, options: Sequence[Option], notes: list[str]) -> None:
    if options:
        names = " ".join(map(str, options))
        notes.append(f"{record.line.location}: these options of ${record.name} have no effect: {names}.")


def parse_estimation_steps(records: Sequence[Record], notes: list[str]) -> list[EstimationStep]:
    steps = []
    current: dict[str, Option] = {}
    for record in records:
        options = parse_options([record], _ESTIMATION_OPTIONS)
        reject_options(options, _REFUSED_ESTIMATION_OPTIONS)
        _note_tuning_options(record, [option for option in options if option.name in _TUNING_NAMES], notes)
        for option in options:
            if option.name == "CONDITIONAL":
                option = replace(option, name="METHOD", value="CONDITIONAL")
            for name in next((group for group in _OPPOSITE_OPTIONS if option.name in group), ()):
                current.pop(name, None)
            current[option.name] = option
        if current.pop("OMITTED", None) is None:
            steps.append(_build_step(current, record.line))
    return steps


def _build_step(options: Mapping[str, Option], line: Line) -> EstimationStep:
    nonmem_method = "ZERO"
    if option := options.get("METHOD"):
        nonmem_method = _METHODS.find_name(option.value or "")
        if nonmem_method in ("", "BAYES", "NUTS", "CHAIN", "HYBRID"):
            raise option.line.build_error(
                f"{format_quoted(str(option))} is not supported. Use METHOD=0, METHOD=1 with or without LAPLACIAN, or "
                "METHOD=IMP, which is exact maximum likelihood, with the penalty of any $PRIOR."
            )
    if options.get("FNLETA", Option("", "", None, line)).value in ("2", "3"):
        raise line.build_error("FNLETA=2 or 3, which takes the ETAs as given, is not supported. Remove it.")
    is_classical = nonmem_method in ("ZERO", "CONDITIONAL")
    has_interaction = "INTERACTION" in options or not (is_classical or "NOINTERACTION" in options)
    if not is_classical:
        method, is_evaluation = "auto", "EONLY" in options and options["EONLY"].parse_integer() > 0
    else:
        method = "fo" if nonmem_method == "ZERO" else "focei" if has_interaction else "foce"
        method = "laplace" if "LAPLACIAN" in options and (method != "fo" or "METHOD" not in options) else method
        is_evaluation = "MAXEVALS" in options and options["MAXEVALS"].parse_integer(-1) == 0
    return EstimationStep(method, nonmem_method, has_interaction, is_evaluation, _map_values([*options.values()]), line)


def parse_covariance(records: Sequence[Record], notes: list[str]) -> CovarianceRequest | None:
    if not records:
        return None
    options = parse_options(records, _COVARIANCE_OPTIONS)
    reject_options(options, {"SIRSAMPLE": "Remove it. `monro bootstrap` gives intervals that need no normality."})
    used_names = ("MATRIX", "PRINT", "UNCONDITIONAL", "CONDITIONAL", "OMITTED")
    _note_tuning_options(records[0], [option for option in options if option.name not in used_names], notes)
    values = _map_values(options)
    matrices: dict[str, Literal["sandwich", "R", "S"]] = {"": "sandwich", "RSR": "sandwich", "R": "R", "S": "S"}
    if (matrix := matrices.get(values.get("MATRIX", "").upper())) is None:
        raise records[0].line.build_error(f"MATRIX is {format_quoted(values['MATRIX'])}. Give R or S, or remove it.")
    return None if "OMITTED" in values else CovarianceRequest(matrix, values, records[0].line)


def parse_simulation(records: Sequence[Record]) -> SimulationRequest | None:
    if not records:
        return None
    options, sources = [], []
    for option in group_options(split_tokens(records), _SIMULATION_OPTIONS):
        if option.spelling.startswith("("):
            sources.append(_parse_source(option))
        else:
            validate_option(option, "SIMULATION", _SIMULATION_OPTIONS)
            options.append(option)
    reject_options(options, {"BOOTSTRAP": "Use `monro bootstrap`.", "TTDF": "Remove it.", "SOURCE_EPS": "Remove it."})
    if "OMITTED" in (values := _map_values(options)):
        return None
    if not sources:
        raise records[0].line.build_error("$SIMULATION has no seed. Give one, as in $SIMULATION (12345).")
    if values.get("TRUE", "").upper().startswith("PRI"):
        raise records[0].line.build_error("TRUE=PRIOR is not supported. Use TRUE=INITIAL or TRUE=FINAL.")
    counts = [option.parse_integer() for option in options if option.name == "SUBPROBLEMS"]
    return SimulationRequest(tuple(sources), max([1, *counts[-1:]]), values, records[0].line)


def _parse_source(option: Option) -> RandomSource:
    first, *others = re.split(r"[\s,]+", option.spelling[1:-1].strip())
    names = {OptionNames("NORMAL UNIFORM NEW").find_name(word) for word in others if not word.isdigit()}
    if "" in names:
        raise option.line.build_error(f"The source {format_quoted(option.spelling)} must be NORMAL or UNIFORM.")
    seed = replace(option, spelling="The seed", value=first).parse_integer(-1, 2**63)
    return RandomSource(seed, "UNIFORM" if "UNIFORM" in names else "NORMAL")


def parse_table(
    record: Record, eta_count: int, is_variable: Callable[[str], bool], expand_aliases: Callable[[Line], str]
) -> TableRequest | None:
    """`is_variable` tells a data item or a variable, such as COND, from an abbreviated option."""
    tokens: list[Token] = []
    for token in split_tokens([record]):
        is_subscript = bool(tokens) and token.text.startswith("(") and re.fullmatch(r"\w+", tokens[-1].text)
        if is_subscript and not _TABLE_OPTIONS.find_name(tokens[-1].text):
            token = Token(tokens.pop().text + token.text, token.line)
        tokens.append(token)
    lists: dict[str, list[tuple[str, str]]] = {"": [], "BY": [], "EXCLUDE_BY": []}
    items, options = lists[""], []

    def is_item(index: int) -> bool:
        neighbours = [token.text for token in tokens[max(index - 1, 0) : index + 2]]
        return "=" not in neighbours and (is_variable(name := tokens[index].text.upper()) or name in ("WRES", "NPD"))

    # The suffix keeps an item from matching an option, as WRES would match WRESCHOL.
    marked = [Token(token.text + " " * is_item(index), token.line) for index, token in enumerate(tokens)]
    for option in group_options(marked, _TABLE_OPTIONS):
        if option.name in ("BY", "EXCLUDE_BY"):
            items = lists[option.name]
        elif option.name:
            validate_option(option, "TABLE", _TABLE_OPTIONS)
            options.append(option)
        else:
            items += _expand_table_item(option, eta_count, expand_aliases)
    if "OMITTED" in (values := _map_values(options)):
        return None
    sort_items, exclusion_items = (tuple(name for name, _ in lists[key]) for key in ("BY", "EXCLUDE_BY"))
    return TableRequest(tuple(lists[""]), sort_items, exclusion_items, values, record.line)


def _expand_table_item(option: Option, eta_count: int, expand_aliases: Callable[[Line], str]) -> list[tuple[str, str]]:
    spelling = option.spelling.strip().upper()
    name = expand_aliases(replace(option.line, text=spelling))
    if match := re.fullmatch(r"ETAS?\((.*)\)", name, re.DOTALL):
        names = [f"ETA{number}" for number in expand_number_list(match[1], eta_count, option.line)]
        return [(x, x) for x in names] if name == spelling else [(x, spelling) for x in names]
    return [(re.sub(r"^ET(?=\d\d$)|^ETA0+(?=\d)", "ETA", re.sub(r"\s", "", name)), (option.value or spelling).upper())]
