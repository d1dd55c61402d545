"""One problem's records, parsed and checked against each other. Nothing here depends on the data."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from monro.frontends.nonmem.abbreviations import Abbreviations
from monro.frontends.nonmem.compartments import ODE_ADVANS, Compartments, parse_compartments
from monro.frontends.nonmem.data_file import DataLayout, parse_layout
from monro.frontends.nonmem.initial_values import Block, Theta, build_default_block, parse_blocks, parse_thetas
from monro.frontends.nonmem.limits import MAX_MATRIX_SIZE
from monro.frontends.nonmem.options import Option, remove_quotes, split_tokens
from monro.frontends.nonmem.priors import PriorValues, separate_priors
from monro.frontends.nonmem.records import CODE_RECORDS, PRIOR_RECORDS, TUNING_RECORDS, Line, Record, select_records
from monro.frontends.nonmem.requests import (
    CovarianceRequest,
    EstimationStep,
    SimulationRequest,
    TableRequest,
    parse_covariance,
    parse_estimation_steps,
    parse_simulation,
    parse_table,
)
from monro.frontends.nonmem.syntax import OUTPUT_COMMANDS, Statement, iterate_statements, parse_code

# If every ETA has this fixed variance, NONMEM leaves their density out of the objective.
_UNCONSTRAINED_VARIANCE = 1e6
# What a later problem takes from the one before it, unless it has these records itself.
_INHERITED_RECORDS = (
    *("INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED", "LEVEL", "THETA", "OMEGA", "SIGMA"),
    *("PRIOR", *PRIOR_RECORDS, *CODE_RECORDS),
)


@dataclass(frozen=True, eq=False)
class Specification:
    """`records` includes those that come from earlier problems."""

    index: int  # Among the problems of the stream.
    records: tuple[Record, ...]
    title: str
    layout: DataLayout
    reuses_data: bool  # It has no $DATA of its own, so its data are the previous problem's, as last simulated.
    compartments: Compartments | None  # None under $PRED.
    code: Mapping[str, Sequence[Statement]]  # By the record's name.
    abbreviations: Abbreviations
    thetas: Sequence[Theta]
    eta_blocks: Sequence[Block]
    eps_blocks: Sequence[Block]
    # NM-TRAN's single-subject data: $OMEGA describes the residuals, and so is in `eps_blocks`.
    is_single_subject: bool
    priors: PriorValues | None
    levels: Mapping[int, str]  # The number of an ETA of $LEVEL -> the heading of its grouping item.
    estimation_steps: tuple[EstimationStep, ...]
    covariance: CovarianceRequest | None
    simulation: SimulationRequest | None
    tables: tuple[TableRequest, ...]
    initial_problem: int | None  # The index of the problem whose estimates $MSFI reads.
    notes: tuple[str, ...]
    # Whether the model itself keeps the residual variances at ETA 0, as Laplace and EM without INTERACTION require.
    freezes_variances: bool = False

    @cached_property
    def eta_count(self) -> int:
        return sum(block.size for block in self.eta_blocks)

    @cached_property
    def eps_count(self) -> int:
        return sum(block.size for block in self.eps_blocks)

    @cached_property
    def assigned_names(self) -> frozenset[str]:
        """The variables and arrays that some statement assigns."""
        return _list_assigned_names(self.code)

    @property
    def likelihood_flag(self) -> int:
        """The F_FLAG that $ESTIMATION gives every record: 1 for LIKELIHOOD, 2 for -2LL, and otherwise 0."""
        return _get_likelihood_flag(self.estimation_steps[-1]) if self.estimation_steps else 0

    def get_line(self, *record_names: str) -> Line:
        """Return the first line of a record with one of these names, or else of the problem."""
        return [*select_records(self.records, *record_names), *self.records][0].line


def _get_likelihood_flag(step: EstimationStep) -> int:
    return 1 if "LIKELIHOOD" in step.options else 2 if "-2LOGLIKELIHOOD" in step.options else 0


def _list_assigned_names(code: Mapping[str, Sequence[Statement]]) -> frozenset[str]:
    return frozenset(x.target[-1].text for body in code.values() for x in iterate_statements(body) if x.target)


def parse_specification(own_records: Sequence[Record], earlier: Sequence[Specification]) -> Specification:
    """Parse a problem, which follows the problems `earlier` in its file."""
    records, initial_problem = _inherit_records(own_records, earlier)
    line = own_records[0].line
    notes = [f"{x.line.location}: ${x.name} has no effect." for x in select_records(own_records, *TUNING_RECORDS)]

    def get_records(name: str, remedy: str = "") -> list[Record]:
        if not (selected := select_records(records, name)) and remedy:
            raise line.build_error(f"The problem has no ${name} record. {remedy}")
        return selected

    inputs, data_records = get_records("INPUT", "List the data items."), get_records("DATA", "Name the data file.")
    layout = parse_layout(inputs, data_records, has_events=not get_records("PRED"))
    reuses_data = not set(get_records("DATA")) <= set(own_records)
    is_same_file = earlier and not reuses_data and earlier[-1].layout.file_name == layout.file_name
    if is_same_file and earlier[-1].layout.list_values("RECORDS") and not layout.list_values("REWIND"):
        raise layout.line.build_error("Reading on after RECORDS= is not supported. Add REWIND, or split the file.")
    compartments = _parse_structure(records, line)
    thetas, omegas, sigmas, priors = separate_priors(
        records, parse_thetas(get_records("THETA")), *(parse_blocks(get_records(x)) for x in ("OMEGA", "SIGMA"))
    )
    abbreviations = Abbreviations(get_records("ABBREVIATED"), layout.labels)
    abbreviations.add_labels(["THETA"], [theta.label for theta in thetas])
    abbreviations.add_labels(["ETA", "MU_"], [label for block in omegas for label in block.labels])
    abbreviations.add_labels(["EPS", "ERR"], [label for block in sigmas for label in block.labels])
    if compartments and get_records("MODEL"):
        names = [x if x.isidentifier() and x not in abbreviations.integer_names else "" for x in compartments.names]
        abbreviations.add_labels(["A", "A_0", "DADT"], names)
    code = {
        name: [x for record in get_records(name) for x in parse_code(record, abbreviations.expand_aliases, notes)]
        for name in CODE_RECORDS
    }
    for statement in iterate_statements([x for body in code.values() for x in body]):
        if statement.kind in OUTPUT_COMMANDS:
            notes.append(f"{statement.line.location}: {statement.kind} has no effect. $TABLE can list values.")
    steps = parse_estimation_steps(get_records("ESTIMATION"), notes)
    if len(set(map(_get_likelihood_flag, steps))) > 1:
        raise steps[-1].line.build_error("The steps differ in LIKELIHOOD or -2LL. Give it in the first $ESTIMATION.")
    simulation, assigned_names = parse_simulation(get_records("SIMULATION")), _list_assigned_names(code)

    eta_count = _count_subscripts(code, "ETA")
    has_likelihood = any(map(_get_likelihood_flag, steps)) or "F_FLAG" in assigned_names
    has_likelihood |= simulation is not None and "NOPREDICTION" in simulation.options
    is_population = sigmas or _count_subscripts(code, "EPS") or _count_subscripts({"PK": code["PK"]}, "ETA")
    is_single_subject = not (is_population or has_likelihood or (eta_count and _count_subscripts(code, "ERR")))
    is_single_subject &= earlier[-1].is_single_subject if earlier else True
    # NONMEM finds initial values for a matrix that has no record.
    residual_count = _count_subscripts(code, "EPS", "ERR")
    omegas = omegas or [build_default_block(line)] * max(eta_count, residual_count * is_single_subject)
    eta_blocks, eps_blocks = ([], omegas) if is_single_subject else (omegas, sigmas)
    eps_blocks = eps_blocks or [build_default_block(line)] * residual_count

    if eta_blocks and all(x.is_fixed and (np.diag(x.initial) == _UNCONSTRAINED_VARIANCE).all() for x in eta_blocks):
        raise (
            eta_blocks[0]
            .lines[0]
            .build_error("Unconstrained ETAs (1E6 FIX) are not supported. Estimate OMEGA, or fit each subject alone.")
        )

    def is_variable(name: str) -> bool:
        return name in assigned_names or name in layout.labels

    eta_count = sum(block.size for block in eta_blocks)
    tables = [parse_table(x, eta_count, is_variable, abbreviations.expand_aliases) for x in get_records("TABLE")]
    return Specification(
        index=len(earlier),
        records=tuple(records),
        title=" ".join(record.line.text for record in get_records("PROBLEM")),
        layout=layout,
        reuses_data=reuses_data,
        compartments=compartments,
        code=code,
        abbreviations=abbreviations,
        thetas=thetas,
        eta_blocks=eta_blocks,
        eps_blocks=eps_blocks,
        is_single_subject=is_single_subject,
        priors=priors,
        levels=_parse_levels(get_records("LEVEL"), layout, eta_count),
        estimation_steps=tuple(steps),
        covariance=parse_covariance(get_records("COVARIANCE"), notes),
        simulation=simulation,
        tables=tuple(table for table in tables if table),
        initial_problem=initial_problem,
        notes=tuple(notes),
    )


def _inherit_records(records: Sequence[Record], earlier: Sequence[Specification]) -> tuple[list[Record], int | None]:
    """Return `records` with those that they lack, and the index of the problem that $MSFI refers to."""
    records = [x for x in records if x.name != "DATA" or not x.line.text.startswith("*")]
    initial_problem, own_names = None, {record.name for record in records}
    for record in select_records(records, "MSFI"):
        file_names = [remove_quotes(token.text) for token in split_tokens([record])[:1]]
        for index, problem in enumerate(earlier):
            if any([step.options.get("MSFO")] == file_names for step in problem.estimation_steps):
                initial_problem = index
        if initial_problem is None:
            raise record.line.build_error(
                "$MSFI is supported only for the MSFO file of an earlier problem, since that format is NONMEM's own. "
                "Copy the estimates into $THETA, $OMEGA and $SIGMA."
            )
    inherited = select_records(earlier[-1].records, *_INHERITED_RECORDS) if earlier else []
    return [*records, *(record for record in inherited if record.name not in own_names)], initial_problem


def _parse_structure(records: Sequence[Record], line: Line) -> Compartments | None:
    names = {record.name for record in records}
    if "PRED" in names:
        for record in select_records(records, "PK", "ERROR", "DES"):
            raise record.line.build_error(f"A problem cannot have both $PRED and ${record.name}. Remove one.")
        for record in select_records(records, "SUBROUTINES"):
            if any(line.text.upper() not in ("", "DP") for line in record.lines):
                raise record.line.build_error(
                    "No Fortran routine is executed, and $PRED needs none. Remove the record."
                )
        return None
    if missing := [name for name in ("SUBROUTINES", "PK", "ERROR") if name not in names]:
        raise line.build_error(f"The problem has no ${missing[0]}. Give $SUBROUTINES, $PK and $ERROR, or else $PRED.")
    compartments = parse_compartments(select_records(records, "SUBROUTINES"), select_records(records, "MODEL"))
    if (compartments.advan in ODE_ADVANS) != ("DES" in names):
        problem = "takes no" if "DES" in names else "needs a"
        raise compartments.line.build_error(f"ADVAN{compartments.advan} {problem} $DES record. ADVAN13 solves ODEs.")
    return compartments


def _count_subscripts(code: Mapping[str, Sequence[Statement]], *array_names: str) -> int:
    """Return the largest constant subscript of these arrays; 1 if they have only others, and 0 if they are unused."""
    subscripts = [
        float(first.text) if first.kind == "number" else 1
        for body in code.values()
        for statement in iterate_statements(body)
        for first, second in zip(statement.formula, statement.formula[1:], strict=False)
        if second.kind == "name" and second.argument_count and second.text in array_names
    ]
    return int(min(max(subscripts, default=0), MAX_MATRIX_SIZE))


def _parse_levels(records: Sequence[Record], layout: DataLayout, eta_count: int) -> dict[int, str]:
    levels = {}
    tokens = [token for token in split_tokens(records) if token.text != "="]
    for (label, line), (text, _) in zip(tokens[::2], [*tokens[1::2], ("", None)], strict=False):
        if label.upper() == "LEVCENTER":
            continue
        entries = [re.fullmatch(r"\s*(\d+)\s*\[\s*\d+\s*\]\s*", entry) for entry in text.strip("()").split(",")]
        if label.upper() not in layout.labels or not all(entries):
            raise line.build_error("$LEVEL needs a data item and its ETAs, as in SID=(3[1],4[2]).")
        for entry in filter(None, entries):
            number = replace(Option("", "An ETA's number", None, line), value=entry[1]).parse_integer(1, eta_count)
            levels[number] = layout.labels[label.upper()]
    return levels
