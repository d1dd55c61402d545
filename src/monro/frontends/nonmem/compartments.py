"""$SUBROUTINES and $MODEL: the compartments of each ADVAN, and the rate constants of each TRANS."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from monro.compiler import Expr
from monro.formatting import format_quoted
from monro.frontends.nonmem.options import (
    Option,
    OptionNames,
    group_options,
    parse_options,
    reject_options,
    remove_quotes,
    split_tokens,
)
from monro.frontends.nonmem.records import Line, Record
from monro.models.dynamics import MAX_STATE_COUNT

# (source, target) -> the first-order rate constant. Compartments are numbered from 1, and 0 is the output.
RateConstants: TypeAlias = dict[tuple[int, int], Expr]

MICHAELIS_MENTEN_ADVAN = 10
GENERAL_LINEAR_ADVANS = (5, 7)
ODE_ADVANS = (6, 8, 9, 13, 14, 15)
# ADVAN -> whether it has a depot, and its number of peripheral compartments.
_LIBRARY_ADVANS = {1: (0, 0), 2: (1, 0), 3: (0, 1), 4: (1, 1), 10: (0, 0), 11: (0, 2), 12: (1, 2)}
# (ADVAN, TRANS) -> its basic parameters besides KA. A name after | is an alternative.
_TRANS_PARAMETERS = {
    **{(advan, 1): "K" for advan in (1, 2)},
    **{(advan, 2): f"CL V|V{advan}" for advan in (1, 2)},
    **{(advan, 3): "CL V Q VSS" for advan in (3, 4)},
    **{(advan, 5): "AOB ALPHA BETA" for advan in (3, 4)},
    (3, 1): "K K12 K21",
    (3, 4): "CL V1|V Q V2",
    (3, 6): "ALPHA BETA K21",
    (4, 1): "K K23 K32",
    (4, 4): "CL V2|V Q V3",
    (4, 6): "ALPHA BETA K32",
    (11, 1): "K K12 K21 K13 K31",
    (11, 4): "CL V1|V Q2 V2 Q3 V3",
    (11, 6): "ALPHA BETA GAMMA K21 K31",
    (12, 1): "K K23 K32 K24 K42",
    (12, 4): "CL V2|V Q3 V3 Q4 V4",
    (12, 6): "ALPHA BETA GAMMA K32 K42",
}
_USER_ROUTINES = "OTHER PRED PK ERROR DES AES MODEL INFN MIX PRIOR CONTR CCONTR CRIT SPTWO USMETA THETAI THETAR"
_SUBROUTINE_OPTIONS = OptionNames("DP|DOUBLE SUBROUTINES", f"ADVAN TRANS SS TOL ATOL SSTOL SSATOL {_USER_ROUTINES}")
_MODEL_OPTIONS = OptionNames("LINK", "COMPARTMENT NCOMPARTMENTS|NCM|NCOMPS NEQUILIBRIUM NPARAMETERS|NPARAMS I_SS")
_ATTRIBUTES = OptionNames("INITIALOFF NOOFF NODOSE EQUILIBRIUM EXCLUDE DEFOBSERVATION DEFDOSE")


@dataclass(frozen=True)
class Compartments:
    """The compartments of PREDPP, numbered from 1. The output compartment follows `names`."""

    advan: int
    trans: int
    names: tuple[str, ...]
    default_dose: int
    default_observation: int
    initially_off: frozenset[int]
    line: Line

    @property
    def output(self) -> int:
        return len(self.names) + 1

    def get_original(self, number: int) -> int:
        """Return `number`, or for a compartment of `typical_copy` the one that it repeats."""
        return (number - 1) % self.output + 1


def parse_compartments(subroutines: Sequence[Record], models: Sequence[Record]) -> Compartments:
    line = subroutines[0].line
    advan, trans = _parse_routines(subroutines)
    if advan not in (*_LIBRARY_ADVANS, *GENERAL_LINEAR_ADVANS, *ODE_ADVANS):
        problem = f"ADVAN{advan} is not supported" if advan else "$SUBROUTINES names no ADVAN"
        raise line.build_error(f"{problem}. Give one of ADVAN1 to ADVAN15, or use $PRED.")
    choices = [choice for key, choice in _TRANS_PARAMETERS if key == advan] or [1]
    if trans not in choices:
        raise line.build_error(f"ADVAN{advan} has no TRANS{trans}. Give one of {sorted(choices)}.")
    if advan in _LIBRARY_ADVANS:
        depot_count, peripheral_count = _LIBRARY_ADVANS[advan]
        names = ("DEPOT",) * depot_count + ("CENTRAL", "PERIPHERAL", "PERIPHERAL2")[: 1 + peripheral_count]
        return Compartments(advan, trans, names, 1, 1 + depot_count, frozenset(), line)
    if not models:
        raise line.build_error(f"ADVAN{advan} needs a $MODEL record with its compartments. Add one.")
    return _parse_model(models, advan, line)


def _parse_routines(records: Sequence[Record]) -> tuple[int, int]:
    numbers = {"ADVAN": 0, "TRANS": 1}
    for option in group_options(split_tokens(records), _SUBROUTINE_OPTIONS):
        text = re.sub(r"^(ADVAN|TRANS|SS)=(?=\D)", "", str(option).upper())
        if match := re.fullmatch(r"(ADVAN|TRANS?|SS|A?TOL|SSA?TOL)=?([0-9]{1,3})", text):
            numbers[{"TRAN": "TRANS"}.get(match[1], match[1])] = int(match[2])
        elif option.name not in ("DP", "SUBROUTINES"):
            raise option.line.build_error(
                f"{format_quoted(str(option))} is not supported: no Fortran routine is executed. Name an ADVAN and a "
                "TRANS, and write the model as abbreviated code."
            )
    return numbers["ADVAN"], numbers["TRANS"]


def _parse_model(records: Sequence[Record], advan: int, line: Line) -> Compartments:
    options = parse_options(records, _MODEL_OPTIONS)
    remedies = {"LINK": "Define the rate constants K12 and so on in $PK.", "I_SS": "Give the steady state as A_0."}
    reject_options(options, remedies | {"NEQUILIBRIUM": "Solve the algebraic equations explicitly in $DES."})
    declared = [_parse_compartment(option) for option in options if option.name == "COMPARTMENT"]
    counts = [option.parse_integer(1, MAX_STATE_COUNT - 1) for option in options if option.name == "NCOMPARTMENTS"]
    if not 0 < (count := max([len(declared), *counts])) < MAX_STATE_COUNT:
        raise records[0].line.build_error(f"$MODEL has {count} compartments. Give from 1 to {MAX_STATE_COUNT - 1}.")
    declared += [("", set())] * (count - len(declared))
    names = tuple(name or f"COMP{number}" for number, (name, _) in enumerate(declared, 1))

    def list_numbers(attribute: str) -> list[int]:
        return [number for number, (name, words) in enumerate(declared, 1) if attribute in (name, *words)]

    dosed = [x for x in (*list_numbers("DEPOT"), *range(1, count + 1)) if x not in list_numbers("NODOSE")]
    default_dose = [*list_numbers("DEFDOSE"), *dosed, 1][0]
    default_observation = [*list_numbers("DEFOBSERVATION"), *list_numbers("CENTRAL"), 1][0]
    return Compartments(advan, 1, names, default_dose, default_observation, frozenset(list_numbers("INITIALOFF")), line)


def _parse_compartment(option: Option) -> tuple[str, set[str]]:
    words = re.findall(r"""'[^']*'|"[^"]*"|[^\s,()]+""", (option.value or "").upper())
    attributes = {_ATTRIBUTES.find_name(word) for word in words}
    if "EQUILIBRIUM" in attributes and _ATTRIBUTES.find_name(words[0]) != "EQUILIBRIUM":
        raise option.line.build_error("An EQUILIBRIUM compartment is not supported. Solve for its amount in $DES.")
    return next((remove_quotes(word) for word in words if not _ATTRIBUTES.find_name(word)), ""), attributes


def compute_library_rates(compartments: Compartments, get_parameter: Callable[[str], Expr]) -> RateConstants:
    """Return the rate constants of ADVAN1 to 4, 11 or 12. `get_parameter` takes alternative names, joined by |."""
    advan, trans = compartments.advan, compartments.trans
    central = compartments.default_observation
    elimination, *exchanges = _convert_parameters(
        trans, list(map(get_parameter, _TRANS_PARAMETERS[advan, trans].split()))
    )
    rates = {(1, 2): get_parameter("KA")} if central == 2 else {}
    rates[central, 0] = elimination
    for peripheral, (outward, inward) in enumerate(zip(exchanges[::2], exchanges[1::2], strict=True), central + 1):
        rates[central, peripheral], rates[peripheral, central] = outward, inward
    return rates


def _convert_parameters(trans: int, values: Sequence[Expr]) -> Sequence[Expr]:
    """Return the elimination rate constant, then those to and from each peripheral compartment."""
    if trans == 1:
        return values
    if trans in (2, 3, 4):
        clearance, volume, *others = values
        flows, volumes = others[::2], [others[1] - volume] if trans == 3 else others[1::2]
        exchanges = [flow / x for flow, other in zip(flows, volumes, strict=True) for x in (volume, other)]
        return [clearance / volume, *exchanges]
    if trans == 5:
        ratio, alpha, beta = values
        values = [alpha, beta, (ratio * beta + alpha) / (ratio + 1)]
    if len(values) == 3:
        alpha, beta, k21 = values
        return [k := alpha * beta / k21, alpha + beta - k21 - k, k21]
    alpha, beta, gamma, k21, k31 = values
    k, total = alpha * beta * gamma / (k21 * k31), alpha + beta + gamma
    k13 = (alpha * beta + alpha * gamma + beta * gamma + k31 * k31 - k31 * total - k * k21) / (k21 - k31)
    return [k, total - k - k13 - k21 - k31, k21, k13, k31]


def find_general_rates(compartments: Compartments, variables: Mapping[str, Expr]) -> RateConstants:
    """Return the rate constants of ADVAN5 or 7, which are the variables named Kij or KiTj."""
    rates: RateConstants = {}
    for name, value in variables.items():
        if not (match := re.fullmatch(r"K([0-9]{1,2})T([0-9]{1,2})|K([0-9]{2,4})", name)):
            continue
        splits: Iterable[tuple[str, str]] = [(match[1], match[2])]
        if digits := match[3]:
            splits = [(digits[:index], digits[index:]) for index in range(1, len(digits))]
        pairs = [
            (int(source), int(target) % compartments.output)
            for source, target in splits
            if 0 < int(source) < compartments.output and int(target) <= compartments.output
            if int(source) != int(target) and target == str(int(target))
        ]
        if len(pairs) > 1:
            raise compartments.line.build_error(f"The rate constant {name} is ambiguous. Write it as in K1T12.")
        rates |= dict.fromkeys(pairs, value)
    if not rates:
        raise compartments.line.build_error(f"ADVAN{compartments.advan} needs rate constants. Define K10 and so on.")
    return rates
