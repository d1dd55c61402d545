"""Allocation targets: the proportion of patients for each arm, as a function of the arms' parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.allocation.arm_statistics import (
    ArmStatistics,
    ExprRow,
    make_equal_proportions,
    normalise_weights,
    select_row,
)
from monro.compiler import (
    Expr,
    Value,
    convert_to_expr,
    decode_graph,
    encode_graph,
    evaluate_graph,
    make_symbol,
    sqrt,
    substitute_nodes,
    sum_terms,
    where,
)
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import set_frozen_fields, validate_positive, validate_real

TARGET_SYNTAX = "rsihr, neyman, urn, or fixed:2,1 for a fixed ratio"
_BINARY_WEIGHT_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "rsihr": sqrt,
    "neyman": lambda p: sqrt(p * (1 - p)),
    "urn": lambda p: 1 / (1 - p),
}
WeightFunction: TypeAlias = Callable[..., Iterable[Value]]
TargetLike: TypeAlias = "Target | str | Iterable[float] | WeightFunction | None"


def make_parameter_symbols(arm_count: int, is_binary: bool) -> list[Expr]:
    """Return symbols for the rates, or for the means followed by the SDs. Trial records store their names."""
    return [
        make_symbol(f"{name} {k}") for name in (("rate",) if is_binary else ("mean", "sd")) for k in range(arm_count)
    ]


def apply_floor(proportions: ExprRow, floor: float | Sequence[float]) -> list[Expr]:
    """Raise each proportion to at least its `floor`, and rescale the others so that the sum stays 1."""
    result, floors = list(proportions), np.broadcast_to(floor, len(proportions)).tolist()
    for _ in range(len(proportions) - 1 if any(floors) else 0):
        at_floor = [proportion <= bound for proportion, bound in zip(result, floors, strict=True)]
        floored_sum = sum_terms(
            where(is_at_floor, bound, 0) for is_at_floor, bound in zip(at_floor, floors, strict=True)
        )
        free_sum = sum_terms(where(is_at_floor, 0, p) for is_at_floor, p in zip(at_floor, proportions, strict=True))
        scale = (1 - floored_sum) / free_sum
        result = [where(*operands) for operands in zip(at_floor, floors, (p * scale for p in proportions), strict=True)]
    return result


def validate_floor(name: str, floor: float | tuple[float, ...], arm_count: int) -> None:
    if isinstance(floor, tuple):
        if len(floor) != arm_count or sum(floor) >= 1:
            raise InputError(f"The floors are {floor}; give one for each of the {arm_count} arms, with a sum below 1.")
    elif floor * arm_count >= 1:
        raise InputError(f"The {name} is {floor:g}; with {arm_count} arms it must be below {1 / arm_count:.3g}.")


class _ArmArray(np.ndarray[tuple[int], np.dtype[np.object_]]):
    """One expression per arm, which NumPy's functions treat as an array of numbers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Iterable[Value], **options: object) -> object:
        if method == "reduce":
            return reduce(ufunc, inputs[0])
        return _apply_elementwise(ufunc, inputs) if method == "__call__" else NotImplemented

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        options: Mapping[str, object],
    ) -> object:
        if function is np.where:
            return _apply_elementwise(where, args)
        if function is np.clip:
            return _apply_elementwise(np.clip, args)
        return super().__array_function__(function, types, args, options)


def _make_arm_array(values: Iterable[object]) -> _ArmArray:
    return np.array(list(values), dtype=object).view(_ArmArray)


def _apply_elementwise(function: Callable[..., object], inputs: Iterable[object]) -> _ArmArray:
    columns = np.broadcast_arrays(*(np.array(x, dtype=object) for x in inputs))
    return _make_arm_array(function(*row) for row in zip(*columns, strict=True))


@dataclass(frozen=True, init=False)
class Target:
    """The allocation proportions that a rule converges to, as a function of the arms' parameters.

    Parameters
    ----------
    weights
        `"rsihr"`, `"neyman"`, `"urn"`, a fixed ratio (`[2, 1]` or `"fixed:2,1"`), or a function that returns one
        positive weight per arm. The function receives the array of success rates, or the arrays of means and SDs. It is
        traced once, so it may use arithmetic and NumPy's functions but not `if`. None selects RSIHR for binary outcomes
        and Neyman for normal ones.
    floor
        The minimum target proportion, in [0, 1): one number for all arms, or one per arm.

    Raises
    ------
    InputError
        If `weights` has none of these forms, or `floor` is out of range.
    """

    weights: str | tuple[float, ...] | WeightFunction | None
    floor: float | tuple[float, ...]
    _traced_weights: tuple[Expr, ...] = field(default=(), init=False, repr=False, compare=False)

    def __init__(
        self, weights: str | Iterable[float] | WeightFunction | None = None, floor: float | Sequence[float] = 0.0
    ) -> None:
        if isinstance(weights, str):
            weights = _parse_weights(weights)
        if not (weights is None or isinstance(weights, str) or callable(weights)):
            if not isinstance(weights, Iterable):
                raise InputError(f"{weights!r} is not a target. Give {TARGET_SYNTAX}, or a function.")
            weights = tuple(validate_positive("A fixed target's weight", weight) for weight in weights)
        floors = tuple(validate_real("The target's floor", x, at_least=0, below=1) for x in np.ravel(floor).tolist())
        set_frozen_fields(self, weights=weights, floor=floors[0] if len(floors) == 1 else floors)

    def to_dict(self) -> JsonObject:
        """Return the stored form. A weight function is stored as its expression graph, so that loading runs no code.

        Returns
        -------
        dict
            The keys `weights` and `floor`, and `formula` for a weight function.
        """
        if self._traced_weights:
            return {
                "weights": self._format_weights(),
                "floor": self.floor,
                "formula": encode_graph(self._traced_weights),
            }
        return {"weights": self.weights, "floor": self.floor}

    @classmethod
    def from_dict(cls, stored: JsonObject) -> Target:
        """Read the stored form of a target.

        Parameters
        ----------
        stored
            The result of `to_dict`.

        Returns
        -------
        Target
            The target. For a weight function, `weights` is the function's description.
        """
        if "formula" not in stored:
            return cls(stored["weights"], stored["floor"])
        node_table, root_indices = stored["formula"]
        nodes, target = decode_graph(node_table), cls(floor=stored["floor"])
        set_frozen_fields(target, weights=stored["weights"], _traced_weights=tuple(nodes[i] for i in root_indices))
        return target

    def _format_weights(self) -> str:
        if self.weights is None:
            return "default"
        if isinstance(self.weights, str):
            return {"rsihr": "RSIHR", "neyman": "Neyman"}.get(self.weights, self.weights)
        if isinstance(self.weights, tuple):
            return "fixed " + ":".join(f"{weight:g}" for weight in self.weights)
        return f"the function {getattr(self.weights, '__name__', type(self.weights).__name__)!r}"

    def __str__(self) -> str:
        return self._format_weights() + (f", floor {self.floor}" if self.floor else "")


def _parse_weights(text: str) -> str | list[float]:
    name, _, arguments = text.strip().lower().partition(":")
    if name in _BINARY_WEIGHT_FUNCTIONS and not arguments:
        return name
    try:
        ratio = [float(part) for part in arguments.replace(":", ",").split(",")] if name == "fixed" else []
    except ValueError:
        ratio = []
    if not ratio:
        raise InputError(f"There is no target {text!r}. Write {TARGET_SYNTAX}.")
    return ratio


def convert_to_target(value: TargetLike) -> Target:
    return value if isinstance(value, Target) else Target(value)


def resolve_target(target: Target, arm_count: int, is_binary: bool) -> Target:
    """Validate `target` against a design, and return it with its default chosen or its weight function traced."""
    validate_floor("target's floor", target.floor, arm_count)
    if target.weights is None:
        return Target("rsihr" if is_binary else "neyman", target.floor)
    if callable(target.weights):
        symbols = make_parameter_symbols(arm_count, is_binary)
        result = target.weights(
            *(_make_arm_array(symbols[i : i + arm_count]) for i in range(0, len(symbols), arm_count))
        )
        if not isinstance(result, Iterable) or len(weights := tuple(map(convert_to_expr, result))) != arm_count:
            raise InputError(f"The target function must return {arm_count} weights, one for each arm.")
        traced_target = Target(target.weights, target.floor)
        set_frozen_fields(traced_target, _traced_weights=weights)
        return traced_target
    if isinstance(target.weights, tuple) and len(target.weights) != arm_count:
        raise InputError(f"The fixed target has {len(target.weights)} weights and the trial has {arm_count} arms.")
    if not is_binary and target.weights in ("rsihr", "urn"):
        raise InputError(f"The target {target} is for binary outcomes. Use neyman, a fixed ratio or a function.")
    return target


def compute_target_proportions(target: Target, arm_count: int, parameters: ExprRow) -> list[Expr]:
    """Return a resolved `target` at `parameters`, ordered as `make_parameter_symbols`. A negative weight gives NaN."""
    is_binary = len(parameters) == arm_count
    weights: Sequence[Value]
    if target._traced_weights:
        substitutions = dict(zip(make_parameter_symbols(arm_count, is_binary), parameters, strict=True))
        weights = [
            where(weight < 0, np.nan, weight) for weight in substitute_nodes(target._traced_weights, substitutions)
        ]
    elif isinstance(target.weights, tuple):
        weights = target.weights
    elif is_binary:
        weights = [_BINARY_WEIGHT_FUNCTIONS[str(target.weights)](rate) for rate in parameters]
    else:
        weights = parameters[arm_count:]  # Neyman allocation: the SDs.
    return apply_floor(normalise_weights(weights), target.floor)


def estimate_target_proportions(target: Target, statistics: ArmStatistics) -> list[Expr]:
    """Return `target` at the current estimates. The proportions are equal until every normal arm has an SD."""
    arm_count = statistics.arm_count
    if statistics.is_binary:
        return compute_target_proportions(target, arm_count, statistics.smoothed_rates)
    parameters = [*statistics.means, *map(sqrt, statistics.sample_variances)]
    proportions = compute_target_proportions(target, arm_count, parameters)
    if isinstance(target.weights, tuple):
        return proportions
    return select_row(statistics.has_positive_variances, proportions, make_equal_proportions(arm_count))


def evaluate_at_random_rates(target: Target, arm_count: int, patient_count: int) -> NDArray[np.float64]:
    """Return `target` at 5,000 combinations of attainable rate estimates, to detect invalid weights before a trial."""
    success_counts = np.linspace(0, patient_count, 21)
    rates = np.random.default_rng(0).choice((success_counts + 0.5) / (patient_count + 1), (arm_count, 5000))
    symbols = make_parameter_symbols(arm_count, is_binary=True)
    proportions = compute_target_proportions(target, arm_count, symbols)
    return np.asarray(evaluate_graph(proportions, dict(zip(symbols, rates, strict=True))))
