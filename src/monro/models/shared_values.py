"""SDs and correlations that are one estimated parameter: equal SDs, a common correlation, repeated blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from monro.errors import ModelError
from monro.models.correlation import CorrelationBlock, merge_overlapping_groups, parse_block_names
from monro.models.parameter_id import ParameterId, format_sd_label
from monro.models.parameter_index import ParameterIndex

# Each entry is a label with several names, a sequence of labels, or a sequence of blocks of names.
SharedSpec: TypeAlias = Sequence[str | Sequence[str] | Sequence[Sequence[str]]]

_EXAMPLES = '"sd(cl,v)", ("sd(cl)", "sd(cl|OCC)"), "corr(ka,cl,v)" or (("cl1", "v1"), ("cl2", "v2"))'


def resolve_shared_groups(
    shared: SharedSpec, resolve_name: Callable[[str], str], existing: Sequence[Sequence[str]] = ()
) -> tuple[tuple[str, ...], ...]:
    """Return disjoint groups of labels, each in the order in which `existing` and `shared` name them."""
    groups = list(existing)
    for entry in [shared] if isinstance(shared, str) else shared:
        for names in _expand_entry(entry):
            labels = list(dict.fromkeys(map(resolve_name, names)))
            if len(labels) < 2 or {ParameterId.parse_label(x).kind for x in labels} not in ({"sd"}, {"correlation"}):
                raise ModelError(
                    f"shared= has {entry!r}, but an entry must name two or more SDs, or correlations, as in "
                    f"{_EXAMPLES}. For one typical value in two formulas, use one parameter in both."
                )
            groups.append(labels)
    return tuple(merge_overlapping_groups(groups))


def _expand_entry(entry: str | Sequence[str] | Sequence[Sequence[str]]) -> Iterator[Sequence[str]]:
    members = [entry] if isinstance(entry, str) else list(entry)
    if all(isinstance(member, str) for member in members):
        yield [label for member in members for label in _expand_label(str(member))]
        return
    if any(isinstance(member, str) for member in members) or len(set(map(len, members))) > 1:
        raise ModelError(f"shared= has {entry!r}, but repeated blocks must have equal sizes, as in {_EXAMPLES}.")
    yield from zip(*map(_list_block_labels, members), strict=True)


def _expand_label(label: str) -> list[str]:
    """Return the labels that `sd(a,b)` or `corr(a,b,c)` stands for."""
    parameter_id = ParameterId.parse_label(label.strip())
    if parameter_id.kind == "typical":
        return [label]
    names, size = ",".join(parameter_id.names).split(","), 1 if parameter_id.kind == "sd" else 2
    return [replace(parameter_id, names=subset).label for subset in itertools.combinations(names, size)]


def _list_block_labels(effects: Sequence[str]) -> list[str]:
    names, level = parse_block_names(effects)
    correlations = [ParameterId("correlation", pair, level).label for pair in itertools.combinations(names, 2)]
    return [*(format_sd_label(name, level) for name in names), *correlations]


def group_equal_blocks(blocks: Sequence[CorrelationBlock], index: ParameterIndex) -> list[list[CorrelationBlock]]:
    """Return `blocks` in groups that have one correlation matrix. Raise `ModelError` for any other kind of sharing."""
    groups: dict[tuple[str | float, ...], list[CorrelationBlock]] = {}
    for block in blocks:
        entries = tuple(index.starts[x] if x in index.fixed else index.get_source(x) for x in block.labels)
        sources = [entry for entry in entries if isinstance(entry, str)]
        is_partly_common = len(set(sources)) < len(sources) and len(set(entries)) > 1
        if is_partly_common or (entries not in groups and any(set(sources) & set(other) for other in groups)):
            raise ModelError(
                f"The correlations {', '.join(block.labels)} are shared in part. A block can have one common "
                "correlation, or repeat the whole of another block, whose names are listed in the same order."
            )
        groups.setdefault(entries, []).append(block)
    return list(groups.values())
