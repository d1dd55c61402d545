"""The table of a model's population parameters, keyed by label."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from monro.models.correlation import CorrelationBlock
from monro.models.parameter_id import LEVEL_SEPARATOR, EffectId, ParameterId, format_sd_label
from monro.models.parameters import Parameter

__all__ = ["EffectId", "ParameterId", "ParameterIndex"]

_Value = TypeVar("_Value")


class ParameterIndex:
    """Every population parameter of a model, in reported order: typical values, then SDs, then correlations.

    Attributes
    ----------
    ids
        Label -> identifier.
    starts
        Label -> starting value, on the reported scale.
    fixed
        The labels of the parameters that are not estimated.
    sources
        For each label that shares the value of an earlier one: that label, which is the one that is estimated.
    zero_sds
        The labels of the SDs that were set to 0. In `starts` they are negligible, but positive.
    grouped_parameters
        The parameters that have a random effect above the subject.
    group_levels
        Level -> the names of the parameters that have an effect at it.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        blocks: Sequence[CorrelationBlock] = (),
        shared: Sequence[Sequence[str]] = (),
    ) -> None:
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._blocks = tuple(blocks)
        entries = [
            (parameter_id, start, flag in parameter.fixed)
            for parameter in parameters
            for parameter_id, start, flag in _iterate_components(parameter)
        ]
        entries.sort(key=lambda entry: entry[0].kind != "typical")
        entries += [
            (parameter_id, start, parameter_id.label in block.fixed)
            for block in blocks
            for parameter_id, start in zip(block.ids, block.starts, strict=True)
        ]
        self.ids: Mapping[str, ParameterId] = {parameter_id.label: parameter_id for parameter_id, _, _ in entries}
        self.starts: Mapping[str, float] = {parameter_id.label: start for parameter_id, start, _ in entries}
        self.fixed = frozenset(parameter_id.label for parameter_id, _, is_fixed in entries if is_fixed)
        groups = [[label for label in self.ids if label in group] for group in shared]
        self.sources: Mapping[str, str] = {label: group[0] for group in groups for label in group[1:]}
        self.zero_sds = frozenset(
            parameter_id.label
            for parameter_id, start, _ in entries
            if parameter_id.kind == "sd" and start == self._parameters[parameter_id.names[0]].negligible_sd
        )
        self.grouped_parameters = tuple(parameter for parameter in parameters if parameter.groups)
        self.group_levels: dict[str, tuple[str, ...]] = {}
        for parameter in self.grouped_parameters:
            for level, _ in parameter.groups:
                self.group_levels[level] = (*self.group_levels.get(level, ()), parameter.name)

    @property
    def group_columns(self) -> list[str]:
        """The data columns that `group_levels` name."""
        return list(dict.fromkeys(name for level in self.group_levels for name in level.split(LEVEL_SEPARATOR)))

    def get_source(self, label: str) -> str:
        """Return the label whose value `label` shares, or else `label`."""
        return self.sources.get(label, label)

    def expand_shared(self, values: Mapping[str, _Value]) -> dict[str, _Value]:
        """Return `values` with an entry for each label that shares the value of one of its keys."""
        if not self.sources:
            return dict(values)
        by_source = {self.get_source(label): value for label, value in values.items()}
        return by_source | {label: by_source[source] for label, source in self.sources.items() if source in by_source}

    def find_id(self, label: str) -> ParameterId | None:
        """Return the identifier for user input, or None. Whitespace and a correlation's name order are ignored."""
        if label in self.ids:
            return self.ids[label]
        ids = {"".join(key.split()): parameter_id for key, parameter_id in self.ids.items()}
        requested = ParameterId.parse_label("".join(label.split()))
        swapped = replace(requested, names=requested.names[::-1])
        return ids.get(requested.label) or ids.get(swapped.label)

    def get_transform(self, label: str) -> Parameter:
        """Return a `Parameter` with the starting value, the bounds and the unconstrained scale of `label`.

        An SD has the log scale, and a correlation the logit scale on (-1, 1). Raises KeyError for an unknown label.
        """
        kind = self.ids[label].kind
        if kind == "correlation":
            return Parameter(label, "logit", self.starts[label], low=-1.0, high=1.0)
        if kind == "sd":
            return Parameter(label, "log", self.starts[label], low=0.0)
        return self._parameters[label]

    def build_parameters(self, starts: Mapping[str, float], fixed: Container[str]) -> tuple[Parameter, ...]:
        """Return the model's parameters with these starting values and fixed labels. An SD of 0 becomes negligible."""

        def build_parameter(name: str, parameter: Parameter) -> Parameter:
            def get_sd(level: str | None = None) -> float:
                return starts[format_sd_label(name, level)] or replace(parameter, start=starts[name]).negligible_sd

            return replace(
                parameter,
                start=starts[name],
                sd=get_sd() if parameter.sd else 0.0,
                between=tuple((level, get_sd(level)) for level in parameter.occasion_columns),
                groups=tuple((level, get_sd(level)) for level, _ in parameter.groups),
                fixed=tuple(
                    flag for parameter_id, _, flag in _iterate_components(parameter) if parameter_id.label in fixed
                ),
            )

        return tuple(build_parameter(name, parameter) for name, parameter in self._parameters.items())

    def build_blocks(self, starts: Mapping[str, float], fixed: Container[str]) -> tuple[CorrelationBlock, ...]:
        """Return the model's correlation blocks with these starting values and fixed labels."""
        return tuple(
            CorrelationBlock(
                block.names,
                tuple(starts[label] for label in block.labels),
                tuple(label for label in block.labels if label in fixed),
                block.level,
            )
            for block in self._blocks
        )


def _iterate_components(parameter: Parameter) -> Iterator[tuple[ParameterId, float, str]]:
    """Yield (identifier, starting value, flag in `Parameter.fixed`) for the typical value and for each SD."""
    names = (parameter.name,)
    yield ParameterId("typical", names), parameter.start, "value"
    if parameter.sd:
        yield ParameterId("sd", names), parameter.sd, "sd"
    for level, sd in (*parameter.between, *parameter.groups):
        yield ParameterId("sd", names, level), sd, f"sd|{level}"
