"""$PRIOR NWPRI: its values, from their own records or from the end of $THETA, $OMEGA and $SIGMA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monro.frontends.nonmem.initial_values import Block, Theta, iterate_block_indices, parse_blocks, parse_thetas
from monro.frontends.nonmem.options import OptionNames, group_options, split_tokens, validate_option
from monro.frontends.nonmem.records import PRIOR_RECORDS, Line, Record, select_records

_COUNT_NAMES = ("NTHETA", "NETA", "NEPS", "NTHP", "NETP", "NEPP")
_OPTIONS = OptionNames("NWPRI TNPRI DISPLAY", f"{' '.join(_COUNT_NAMES)} NPEXP PLEV ITYP NSAM ISS ICMAX CNT")


@dataclass(frozen=True)
class PriorValues:
    """The priors of the first elements of THETA, OMEGA and SIGMA. There is one df for each block that is not SAME."""

    theta_means: Sequence[float]
    theta_blocks: Sequence[Block]
    omega_blocks: Sequence[Block]
    omega_dfs: Sequence[float]
    sigma_blocks: Sequence[Block]
    sigma_dfs: Sequence[float]
    line: Line


def separate_priors(
    records: Sequence[Record], thetas: list[Theta], omegas: list[Block], sigmas: list[Block]
) -> tuple[list[Theta], list[Block], list[Block], PriorValues | None]:
    """Return the model's own parameters, and the priors."""
    if not (prior_records := select_records(records, "PRIOR")):
        for record in select_records(records, *PRIOR_RECORDS):
            raise record.line.build_error(f"${record.name} needs the record $PRIOR NWPRI. Add it, or remove this one.")
        return thetas, omegas, sigmas, None
    line, counts = prior_records[0].line, _parse_counts(prior_records)
    if select_records(records, *PRIOR_RECORDS):
        means, omega_dfs, sigma_dfs = (
            [theta.initial for theta in parse_thetas(select_records(records, name))]
            for name in ("THETAP", "OMEGAPD", "SIGMAPD")
        )
        theta_blocks, omega_blocks, sigma_blocks = (
            parse_blocks(select_records(records, name)) for name in ("THETAPV", "OMEGAP", "SIGMAP")
        )
    else:
        if "NTHETA" not in counts or "NETA" not in counts:
            raise line.build_error("$PRIOR needs NTHETA and NETA, or the records $THETAP, $OMEGAP and so on.")
        thetas, values = thetas[: counts["NTHETA"]], [theta.initial for theta in thetas[counts["NTHETA"] :]]
        omegas, others = _split_blocks(omegas, counts["NETA"], line)
        theta_blocks, others = _split_blocks(others, counts.get("NTHP", 0), line)
        omega_blocks = _split_blocks(others, counts.get("NETP", 0), line)[0]
        sigmas, others = _split_blocks(sigmas, counts["NEPS"], line) if counts.get("NEPS") else (sigmas, [])
        sigma_blocks = _split_blocks(others, counts.get("NEPP", 0), line)[0]
        means, dfs = values[: counts.get("NTHP", 0)], values[counts.get("NTHP", 0) :]
        omega_dfs, sigma_dfs = dfs[: _count_distinct(omega_blocks)], dfs[_count_distinct(omega_blocks) :]
    if not len(means) == sum(block.size for block in theta_blocks) <= len(thetas):
        raise line.build_error(f"The prior has {len(means)} means. Give each a THETA, and a row of their variances.")
    for name, blocks, dfs, model_values in (
        ("OMEGA", omega_blocks, omega_dfs, omegas),
        ("SIGMA", sigma_blocks, sigma_dfs, sigmas),
    ):
        if len(dfs) < _count_distinct(blocks) or [x.size for x in blocks] != [
            x.size for x in model_values[: len(blocks)]
        ]:
            raise line.build_error(
                f"The prior of {name} needs the blocks of ${name}, each with its degrees of freedom."
            )
    return (
        thetas,
        omegas,
        sigmas,
        PriorValues(means, theta_blocks, omega_blocks, omega_dfs, sigma_blocks, sigma_dfs, line),
    )


def _parse_counts(records: Sequence[Record]) -> dict[str, int]:
    counts = {}
    for option in group_options(split_tokens(records), _OPTIONS):
        if option.name == "TNPRI" or option.spelling.startswith("("):
            raise option.line.build_error("TNPRI and conditional priors are not supported. Use $PRIOR NWPRI.")
        validate_option(option, "PRIOR", _OPTIONS)
        if option.name in _COUNT_NAMES:
            counts[option.name] = option.parse_integer()
    return counts


def _count_distinct(blocks: Sequence[Block]) -> int:
    return sum(not block.is_same for block in blocks)


def _split_blocks(blocks: list[Block], size: int, line: Line) -> tuple[list[Block], list[Block]]:
    """Return the blocks of the first `size` rows, and the others."""
    stops = [0, *(indices.stop for _, indices in iterate_block_indices(blocks))]
    if size not in stops:
        raise line.build_error(f"A count of $PRIOR is {size}, and no block of $OMEGA or $SIGMA ends there. Correct it.")
    return blocks[: stops.index(size)], blocks[stops.index(size) :]
