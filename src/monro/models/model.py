"""The model: frozen data that fitting, prediction and simulation all read."""

from __future__ import annotations

import json
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from monro.compiler import Expr, Value, substitute_nodes
from monro.errors import ModelError
from monro.keywords import format_suggestion, guard_keywords
from monro.models.columns import Column
from monro.models.correlation import CorrelationBlock
from monro.models.dynamics import Dynamics
from monro.models.error_terms import CorrelatedError
from monro.models.events import Event
from monro.models.expression_tree import collect_expressions, rewrite_expressions
from monro.models.mixture import CLASS_INDEX, Mixture
from monro.models.observation_model import ObservationModel
from monro.models.parameter_id import format_sd_label
from monro.models.parameter_index import ParameterIndex
from monro.models.parameters import Parameter
from monro.models.priors import Prior, resolve_priors
from monro.models.quantity import Quantity
from monro.models.shared_values import SharedSpec, group_equal_blocks, resolve_shared_groups
from monro.models.storage import COMPONENT_SCHEMAS, decode_tree, encode_tree
from monro.models.stream_binding import StreamBinding
from monro.storage.schema import JsonObject, Schema, SchemaRegistry, map_fields


@guard_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An immutable nonlinear mixed-effects model. Create one with `@mo.model` or `mo.load_model`.

    Population parameters are addressed by label: `cl` (typical value, natural scale), `sd(cl)` and `sd(cl|OCC)`
    (SDs between subjects and between occasions, on the scale where the effect is normal) and `corr(cl,v)`.

    Attributes
    ----------
    name
        The name of the model function.
    parameters
        The parameters, in declaration order.
    columns
        The covariates that the formulas use.
    blocks
        The blocks of correlated random effects.
    dynamics
        The states and their differential equations.
    observations
        One (label, observation model) pair per endpoint. The label is None if the function returned no dict.
    start_time
        The time at which each subject's clock starts, in the unit of TIME, or None for the subject's first row.
    source
        The source text, or "" if it is unavailable. It is never executed.
    mixture
        The classes of subjects and their probabilities, or None for a single population.
    shared
        The groups of SDs, or of correlations, that are one parameter each.
    priors
        The priors, whose penalty a fit adds to -2LL.
    stream_binding
        For a model from a NONMEM control stream, what it needs to read data as the stream does. Otherwise None.
    quantities
        The named formulas, such as the arguments of `mo.pk`. They are reported, and do not affect the likelihood.
    """

    name: str
    parameters: tuple[Parameter, ...]
    columns: tuple[Column, ...]
    blocks: tuple[CorrelationBlock, ...]
    dynamics: Dynamics
    observations: tuple[tuple[str | None, ObservationModel], ...]
    start_time: float | None
    source: str
    mixture: Mixture | None = None
    shared: tuple[tuple[str, ...], ...] = ()
    priors: tuple[Prior, ...] = ()
    stream_binding: StreamBinding | None = None
    quantities: tuple[Quantity, ...] = ()

    def __repr__(self) -> str:
        return f"<Model {self.name}: {', '.join(self.starts)}>"

    def __str__(self) -> str:
        return self.source or repr(self)

    @cached_property
    def parameter_index(self) -> ParameterIndex:
        """The identifier, starting value and transform of every population parameter, by label."""
        return ParameterIndex(self.parameters, self.blocks, self.shared)

    @property
    def starts(self) -> dict[str, float]:
        """Label -> starting value of every population parameter: typical values, then SDs, then correlations."""
        return dict(self.parameter_index.starts)

    @property
    def fixed(self) -> frozenset[str]:
        """The labels of the population parameters that are not estimated."""
        return self.parameter_index.fixed

    @property
    def free(self) -> list[str]:
        """The labels of the population parameters that a fit estimates, in the order of `starts`.

        Of labels that share a value, it has the first.
        """
        index = self.parameter_index
        return [label for label in index.ids if label not in index.fixed and label not in index.sources]

    @property
    def formulas(self) -> list[Expr]:
        """Every expression in the states, the observation models and the class probabilities."""
        return list(self._formulas)

    @cached_property
    def class_models(self) -> tuple[Model, ...]:
        """For each class of `mixture`, the model of its subjects, with all the parameters. Otherwise this model."""
        if self.mixture is None:
            return (self,)
        unmixed = replace(self, mixture=None)
        return tuple(unmixed.substitute_symbols({CLASS_INDEX: index}) for index in range(len(self.mixture.names)))

    @property
    def has_row_dependence(self) -> bool:
        """Whether the parameters act on a row through earlier rows: by a state, or by a carried variable."""
        inputs = self.dynamics.trace_inputs(variable.symbol for variable in self.dynamics.carried)
        return bool(self.dynamics.states) or not inputs.isdisjoint([CLASS_INDEX, *(x.symbol for x in self.parameters)])

    @property
    def observation_models(self) -> list[ObservationModel]:
        """The observation model of each endpoint, in the order of `observations`."""
        return [observation_model for _, observation_model in self.observations]

    @property
    def event_models(self) -> dict[int, Event]:
        """Endpoint index -> observation model, for the time-to-event endpoints."""
        return {index: event for index, event in enumerate(self.observation_models) if isinstance(event, Event)}

    @property
    def correlated_errors(self) -> dict[int, CorrelatedError]:
        """Endpoint index -> conditional distribution of its residual, for the endpoints with shared error terms."""
        return {index: x.correlated_error for index, x in enumerate(self.observation_models) if x.correlated_error}

    def starting_at(self, values: Mapping[str, float]) -> Model:
        """Return a copy with other starting values.

        Parameters
        ----------
        values
            Label -> starting value, on the scale of `starts`. Other parameters keep theirs. A value may be on its
            bound, and a correlation matrix may be singular. An SD of 0 retains its effect, with a negligible SD.

        Returns
        -------
        Model
            The modified copy.

        Raises
        ------
        ModelError
            If a label is unknown, a value is out of range, or a correlation matrix is not positive semi-definite.
        """
        starts, index = self.starts, self.parameter_index
        for name, value in values.items():
            label = self.resolve_name(name)
            try:
                starts[label] = float(value)
            except (TypeError, ValueError):
                raise ModelError(f"The starting value of {label} is {value!r}, but it must be a number.") from None
            if self._is_sd(label) and not starts[label] >= 0:
                raise ModelError(f"The starting value of {label} is {starts[label]:g}, but it must be above 0, or 0.")
        if self.shared:
            requested = {label: starts[label] for label in map(self.resolve_name, values)}
            starts |= index.expand_shared(requested)
            if label := next((x for x, value in requested.items() if not math.isclose(value, starts[x])), ""):
                group = ", ".join(next(group for group in self.shared if label in group))
                raise ModelError(
                    f"{group} share one value, which cannot be {requested[label]:g} and {starts[label]:g}."
                )
        # A negligible SD is relative to its typical value, which may have changed.
        starts |= {label: 0.0 for label in index.zero_sds if starts[label] == index.starts[label]}
        return self._replace_starts(starts, self.fixed)

    def fixing(self, values: Mapping[str, float] | Iterable[str]) -> Model:
        """Return a copy in which these population parameters are not estimated.

        Parameters
        ----------
        values
            Label -> value on the scale of `starts`, or labels to fix at their starting values. An SD of 0 removes
            that random effect and its correlations.

        Returns
        -------
        Model
            The modified copy.

        Raises
        ------
        ModelError
            If a label is unknown, a value is out of range, or a correlation matrix is not positive semi-definite.
        """
        labels = set(map(self.resolve_name, [values] if isinstance(values, str) else values))
        labels = set(self.parameter_index.expand_shared(dict.fromkeys(labels)))
        model = self._replace_starts(self.starts, self.fixed | labels)
        if isinstance(values, Mapping):
            model = model.starting_at(values)
        zero_sds = labels & model.parameter_index.zero_sds
        return model._remove_random_effects(zero_sds) if zero_sds else model

    def sharing(self, shared: SharedSpec) -> Model:
        """Return a copy in which SDs, or correlations, are one parameter.

        Parameters
        ----------
        shared
            As for `mo.model`. A group starts at the value of its first label, or is fixed if one of them is.

        Returns
        -------
        Model
            The modified copy.

        Raises
        ------
        ModelError
            If a label is unknown, a group is fixed at different values, or a block's correlations are shared in part.
        """
        model = replace(self, shared=resolve_shared_groups(shared, self.resolve_name, self.shared))
        starts, index = self.starts, self.parameter_index
        if grouped := [x for group in model.shared for x in group if index.ids[x].level in index.group_levels]:
            raise ModelError(f"{grouped[0]} is an SD between groups, which cannot be shared. Estimate it, or fix it.")
        fixed_values = {label: starts[label] for group in model.shared for label in group if label in self.fixed}
        first_values = {group[0]: starts[group[0]] for group in model.shared if self.fixed.isdisjoint(group)}
        model = model.starting_at(first_values | fixed_values).fixing(list(fixed_values))
        group_equal_blocks(model.blocks, model.parameter_index)
        return model

    def with_priors(self, priors: Prior | Sequence[Prior]) -> Model:
        """Return a copy with these priors in place of its own.

        Parameters
        ----------
        priors
            Results of `mo.NormalPrior`, `mo.LogNormalPrior`, `mo.InverseWishartPrior` or `Fit.build_priors`. An empty
            list removes the priors.

        Returns
        -------
        Model
            The modified copy.

        Raises
        ------
        ModelError
            If a prior names an unknown parameter, or does not cover its range.
        """
        return replace(self, priors=resolve_priors(priors, self.parameter_index, self.resolve_name))

    def find_zero_sds(self, values: Mapping[str, float]) -> list[str]:
        """Return the keys of `values` that set an SD to 0.

        Parameters
        ----------
        values
            Label -> value, on the scale of `starts`.

        Returns
        -------
        list[str]
            The keys, spelled as in `values`.

        Raises
        ------
        ModelError
            If a label is unknown.
        """
        return [name for name, value in values.items() if self._is_sd(self.resolve_name(name)) and value == 0]

    def resolve_name(self, name: str) -> str:
        """Return the canonical label of a population parameter.

        Parameters
        ----------
        name
            A label, which may contain whitespace or have a correlation's two names in either order.

        Returns
        -------
        str
            The key in `starts`.

        Raises
        ------
        ModelError
            If the model has no such parameter.
        """
        if (parameter_id := self.parameter_index.find_id(str(name))) is None:
            problem = f"The model {self.name} has no parameter {name!r}. It has {', '.join(self.starts)}."
            raise ModelError(problem + format_suggestion(str(name), self.starts))
        return parameter_id.label

    def substitute_symbols(self, replacements: Mapping[Expr, Value]) -> Model:
        """Return a copy with leaves of the expression graph replaced.

        Parameters
        ----------
        replacements
            Symbol -> expression or number. The caller must add the parameters and columns of any new symbols.

        Returns
        -------
        Model
            The modified copy.
        """
        return rewrite_expressions(self, lambda roots: substitute_nodes(roots, replacements))

    def structure(self) -> str:
        """Return a key that is equal for models that compile to the same code.

        Returns
        -------
        str
            JSON text, independent of starting values and correlations. Stored job keys depend on it.
        """
        return self._structure

    def to_dict(self) -> JsonObject:
        """Return the model as JSON-compatible data.

        Returns
        -------
        dict
            The expression graph and the component tree, which `from_dict` reads.
        """
        return encode_tree(self, _SCHEMAS)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Model:
        """Construct a model from stored data, without executing its source text.

        Parameters
        ----------
        stored
            The result of `to_dict`.

        Returns
        -------
        Model
            The stored model.

        Raises
        ------
        KeyError
            If `stored` names an unknown class or field.
        TypeError
            If `stored` does not encode a complete model.
        """
        model = decode_tree(stored, _SCHEMAS)
        if not isinstance(model, Model):
            raise TypeError(f"The stored data encode a {type(model).__name__}, not a Model.")
        return model

    @cached_property
    def _formulas(self) -> list[Expr]:
        return collect_expressions((self.dynamics.separate_event_times(), self.observations, self.mixture))

    @cached_property
    def _structure(self) -> str:
        inputs = tuple(
            (parameter.name, parameter.scale, parameter.low, parameter.high, parameter.occasion_columns)
            for parameter in self.parameters
        )
        tree = (inputs, self.columns, self.dynamics, self.observations, self.start_time)
        return json.dumps(encode_tree((*tree, self.mixture.names, self.mixture.weights) if self.mixture else tree))

    def _is_sd(self, label: str) -> bool:
        return self.parameter_index.ids[label].kind == "sd"

    def _replace_starts(self, starts: Mapping[str, float], fixed: Container[str]) -> Model:
        index = self.parameter_index
        model = replace(
            self, parameters=index.build_parameters(starts, fixed), blocks=index.build_blocks(starts, fixed)
        )
        model.__dict__.update(_structure=self._structure, _formulas=self._formulas)  # Unchanged, and slow to find.
        return model

    def _remove_random_effects(self, sd_labels: set[str]) -> Model:
        def is_retained(name: str, level: str | None = None) -> bool:
            return format_sd_label(name, level) not in sd_labels

        parameters = tuple(
            replace(
                parameter,
                sd=parameter.sd if is_retained(parameter.name) else 0.0,
                between=tuple((level, sd) for level, sd in parameter.between if is_retained(parameter.name, level)),
                groups=tuple((level, sd) for level, sd in parameter.groups if is_retained(parameter.name, level)),
            )
            for parameter in self.parameters
        )
        block_names = [tuple(x for x in block.names if is_retained(x, block.level)) for block in self.blocks]
        blocks = tuple(
            CorrelationBlock(names, (0.0,) * math.comb(len(names), 2), level=block.level)
            for block, names in zip(self.blocks, block_names, strict=True)
            if len(names) > 1
        )
        labels = ParameterIndex(parameters, blocks).ids
        if orphans := [label for prior in self.priors for label in prior.labels if label not in labels]:
            raise ModelError(
                f"{orphans[0]} has a prior, so its random effect cannot be removed. Remove that prior first, with "
                "`with_priors`."
            )
        groups = [tuple(label for label in group if label in labels) for group in self.shared]
        model = replace(self, parameters=parameters, blocks=blocks, shared=tuple(x for x in groups if len(x) > 1))
        return model._replace_starts(self.starts, self.fixed)


_MODEL_FIELDS = map_fields(
    "name", "parameters", "columns", "blocks", "dynamics", "observations", "start_time", "source", "mixture"
) | map_fields("shared", "priors", "stream_binding", "quantities")
_SCHEMAS = SchemaRegistry([*COMPONENT_SCHEMAS.by_tag.values(), Schema[object](Model, "Model", _MODEL_FIELDS)])
