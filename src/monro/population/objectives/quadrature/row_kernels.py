"""Compiled: the integrand of a model without states, differentiated with respect to its linear predictors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement, islice

from monro.compiler import (
    CompileTarget,
    Expr,
    FunctionBuilder,
    Kernel,
    ModuleBuilder,
    Value,
    compile_static_module,
    compute_tangent_graphs,
    convert_to_expr,
    find_symbols,
    is_constant,
    is_finite,
    lane_any,
    lane_sum,
    log,
    make_symbol,
    sort_topologically,
    substitute_nodes,
    sum_terms,
    where,
)
from monro.frozen import frozen_dataclass
from monro.models import Model
from monro.models.columns import DV, PREVIOUS, SD_FLOOR, TIME
from monro.population.objectives.quadrature.integrand import INTEGRAND_SIGNATURE, NEGLIGIBLE_WEIGHT
from monro.population.objectives.quadrature.predictors import expand_logarithms, separate_logarithms, split_formulas
from monro.population.objectives.quadrature.rules import BLOCK_SIZE
from monro.population.problem.problem import list_information_terms

# The time of the endpoint's previous observation, or else the start of the period.
PREVIOUS_TIME = make_symbol("<previous time>")
# Beyond this or its reciprocal, a product is moved into the sum, before it can overflow or underflow.
_MAX_PRODUCT = 1e280
# A formula with more nodes takes NumPy longer than a sort of its argument.
_MIN_COSTLY_NODE_COUNT = 20


@frozen_dataclass
class RowModelKey:
    """Everything that the generated code depends on."""

    model_structure: str
    sample_types: tuple[tuple[int, bool], ...]
    # The kernel input of each active input. The first `effect_count` are the effects.
    input_indices: tuple[int, ...]
    effect_count: int
    # If false, each parameter is a predictor, and no design column is needed.
    merges_terms: bool
    target: CompileTarget
    model: Model = field(compare=False)


class RowModel:
    """A model's log density as a function of predictors, and its kernels.

    The kernels' `data` are the first row of each subject, the sample type of each row, and a matrix with a row for each
    of `columns` and a column for each observation. `curvatures` has a row of the same length for each of `pairs`.
    """

    def __init__(self, key: RowModelKey) -> None:
        self._key, model = key, key.model
        inputs = [make_symbol(f"<input {index}>") for index in range(len(model.parameters))]
        natural: dict[Expr, Value] = {
            p.symbol: p.convert_to_natural(x) for p, x in zip(model.parameters, inputs, strict=True)
        }
        groups, arguments = [], model.formulas
        for endpoint, censored in key.sample_types:
            observation_model = model.observation_models[endpoint]
            group = [observation_model.log_likelihood(censored), *list_information_terms(observation_model, censored)]
            if (carried := observation_model.carried_state) is not None:
                arguments = [*arguments, *substitute_nodes([carried], {TIME: PREVIOUS_TIME})]
                group = substitute_nodes(group, {PREVIOUS: arguments[-1]})
            log_density, *terms = substitute_nodes(group, natural)
            groups.append([expand_logarithms(log_density), *terms])
        arguments = substitute_nodes(arguments, natural) if key.merges_terms else []
        formulas, self.predictors, self.data_terms = split_formulas([x for y in groups for x in y], inputs, arguments)
        remaining = iter(formulas)
        # For each sample type: the log density, then each information term's value and weight.
        self._formulas = [list(islice(remaining, len(group))) for group in groups]

        # The predictors that have derivatives, and the design column of each active input in them.
        self.active = [p for p in self.predictors if set(p.coefficients) & set(key.input_indices)]
        self.designs = [
            {j: p.coefficients[index] for j, index in enumerate(key.input_indices) if index in p.coefficients}
            for p in self.active
        ]
        self.pairs = list(combinations_with_replacement(range(len(self.active)), 2))
        # The design of each active predictor comes first, as a block of rows.
        self.columns = [x for design in self.designs for x in design.values()]
        others = [x for p in self.predictors for x in (p.offset, *p.coefficients.values()) if not is_constant(x, 0)]
        self.columns += [x for x in dict.fromkeys([*others, *self.data_terms.values()]) if x not in set(self.columns)]

        # Such as a count's factorial, which is evaluated once for each distinct value.
        self.response_formulas = [
            x
            for x in self.columns
            if set(find_symbols([x])) == {DV} and len(sort_topologically([x])) > _MIN_COSTLY_NODE_COUNT
        ]
        self.location_symbols = _find_location_symbols(model)
        self.log_densities = [formulas[0] for formulas in self._formulas]
        self._variables = [predictor.symbol for predictor in self.active]
        derivatives = compute_tangent_graphs(self.log_densities, self._variables, self.pairs)
        self._gradients = [x[: len(self.active)] for x in derivatives]
        self.hessians = [x[len(self.active) :] for x in derivatives]

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        kernels = compile_static_module(build_row_module, self._key)
        return {**kernels, "gradients": kernels["hessians"]}

    def build_module(self) -> ModuleBuilder:
        module = ModuleBuilder(BLOCK_SIZE, inline_math=True)
        self._emit_values(module.add_function("values", **INTEGRAND_SIGNATURE))
        self._emit_derivatives(module.add_function("hessians", **INTEGRAND_SIGNATURE))
        self._emit_linearised(module.add_function("linearised", **INTEGRAND_SIGNATURE))
        return module

    def _iterate_rows(self, f: FunctionBuilder) -> Iterator[_Row]:
        """Yield, within one loop over the subject's rows, a branch for each sample type."""
        key, data, subject = self._key, f.buffers["data"], f.scalars["subject"]
        starts, types, matrix = data.load_buffer(0, "int"), data.load_buffer(1, "int"), data.load_buffer(2)
        row_count = data.load_buffer(3, "int")[0]
        inputs = [f.buffers["inputs"][index] for index in range(len(key.model.parameters))]
        sd_floors = [f.buffers["settings"][1 + endpoint] for endpoint, _ in key.sample_types]
        with f.emit_for(starts[subject], starts[subject + 1]) as index:
            columns = {x: matrix[i * row_count + index] for i, x in enumerate(self.columns)}
            columns |= {convert_to_expr(x): convert_to_expr(x) for x in (0.0, 1.0)}
            bindings = {symbol: columns[x] for symbol, x in self.data_terms.items()}
            for p in self.predictors:
                terms = [inputs[j] * columns[x] for j, x in p.coefficients.items()]
                bindings[p.symbol] = sum_terms([columns.get(p.offset, 0.0), *terms])
            designs = [{j: columns[x] for j, x in design.items()} for design in self.designs]
            for sample_type, sd_floor in enumerate(sd_floors):
                with f.emit_if(len(sd_floors) == 1 or types[index] == sample_type):
                    yield _Row(index, row_count, sample_type, bindings | {SD_FLOOR: sd_floor}, designs)

    def _evaluate_formulas(self, formulas: Sequence[Expr], row: _Row, effects: Sequence[Expr]) -> list[Expr]:
        bindings: dict[Expr, Value] = dict(row.bindings)
        for predictor, design in zip(self.active, row.designs, strict=True):
            terms = [effect * design[j] for j, effect in enumerate(effects) if j in design]
            bindings[predictor.symbol] = sum_terms([bindings[predictor.symbol], *terms])
        return substitute_nodes(formulas, bindings)

    def _load_effects(self, f: FunctionBuilder, block: Expr) -> list[Expr]:
        d = self._key.effect_count
        return [f.buffers["effects"].lanes[block * d + j] for j in range(d)]

    def _emit_values(self, f: FunctionBuilder) -> None:
        """Logarithms would be most of a row's cost, so the sum is `out` minus the logarithm of a product."""
        out, products, block_count = f.buffers["out"].lanes, f.buffers["weights"].lanes, f.scalars["block_count"]
        per_node = {p.symbol for p, x in zip(self.active, self.designs, strict=True) if min(x) < self._key.effect_count}
        splits = [separate_logarithms(x, per_node) for x in self.log_densities]
        with f.emit_for(block_count) as block:
            out[block], products[block] = 0.0, 1.0
        for row in self._iterate_rows(f):
            with f.emit_for(block_count) as block:
                remainder, divisors = splits[row.sample_type]
                term, *factors = self._evaluate_formulas([remainder, *divisors], row, self._load_effects(f, block))
                out[block] = out[block] + term
                for factor in factors:
                    previous = products[block]
                    products[block] = product = previous * factor
                    with f.emit_if(lane_any(~((product > 1 / _MAX_PRODUCT) & (product < _MAX_PRODUCT)))):
                        out[block], products[block] = out[block] - log(previous) - log(factor), 1.0
        if any(divisors for _, divisors in splits):
            with f.emit_for(block_count) as block:
                out[block] = out[block] - log(products[block])

    def _emit_derivatives(self, f: FunctionBuilder) -> None:
        out, block_count, n = f.buffers["out"].lanes, f.scalars["block_count"], len(self._key.input_indices)
        with f.emit_for(block_count * n) as index:
            out[index] = 0.0
        for row in self._iterate_rows(f):
            sums = [f.create_variable(0.0) for _ in self.pairs]
            with f.emit_for(block_count) as block:
                formulas = [*self.hessians[row.sample_type], *self._gradients[row.sample_type]]
                values = self._evaluate_formulas(formulas, row, self._load_effects(f, block))
                weight = f.buffers["weights"].lanes[block]
                for total, value in zip(sums, values, strict=False):
                    total.add(where(weight > NEGLIGIBLE_WEIGHT, weight * value, 0))
                for j, term in _apply_designs(row.designs, values[len(sums) :]).items():
                    out[block * n + j] = out[block * n + j] + term
            for pair, total in enumerate(sums):
                f.buffers["curvatures"][pair * row.row_count + row.index] = lane_sum(total.get())

    def _emit_linearised(self, f: FunctionBuilder) -> None:
        d, n, count = self._key.effect_count, len(self._key.input_indices), len(self.active)
        effects = [f.buffers["effects"][j] for j in range(d)]
        sums = [f.create_variable(0.0, shared=True) for _ in range(d + d * n)]
        for row in self._iterate_rows(f):
            _, *terms = self._formulas[row.sample_type]
            slopes = compute_tangent_graphs(terms[::2], self._variables)
            products = [
                sum_terms(
                    _drop_undefined(x[k] * (weight * x[m])) for x, weight in zip(slopes, terms[1::2], strict=True)
                )
                for k, m in self.pairs
            ]
            values = self._evaluate_formulas([*self._gradients[row.sample_type], *products], row, effects)
            matrix = {}
            for pair, ((k, m), value) in enumerate(zip(self.pairs, values[count:], strict=True)):
                matrix[k, m] = matrix[m, k] = value
                f.buffers["curvatures"][pair * row.row_count + row.index] = value
            gradient = _apply_designs(row.designs, values[:count])
            for j in range(d):
                sums[j].add(gradient.get(j, 0.0))
                weights = [
                    sum_terms(x.get(j, 0.0) * matrix[k, m] for k, x in enumerate(row.designs)) for m in range(count)
                ]
                for i, term in _apply_designs(row.designs, weights).items():
                    sums[d + j * n + i].add(term)
        for index, total in enumerate(sums):
            f.buffers["out"][index] = total.get()


@frozen_dataclass(eq=False)
class _Row:
    """The values that a kernel has loaded for one row. The predictors in `bindings` are without the effects."""

    index: Expr
    row_count: Expr
    sample_type: int
    bindings: dict[Expr, Expr]
    designs: list[dict[int, Expr]]


def _find_location_symbols(model: Model) -> set[Expr]:
    """Return the symbols of the predictions, without a hazard's shape: that is the reciprocal SD of log time."""
    powers = (
        x for x in sort_topologically(x.cumulative_hazard for x in model.event_models.values()) if x.op == "power"
    )
    shapes = find_symbols(x.args[1] for x in powers if TIME in set(find_symbols(x.args[:1])))
    return set(find_symbols(x.location for x in model.observation_models)) - set(shapes)


def _drop_undefined(value: Expr) -> Expr:
    return where(is_finite(value), value, 0) if find_symbols([value]) else value


def _apply_designs(designs: Sequence[dict[int, Expr]], derivatives: Sequence[Expr]) -> dict[int, Expr]:
    """Carry `derivatives` with respect to the predictors to the active inputs, by the chain rule."""
    results: dict[int, Expr] = {}
    for design, derivative in zip(designs, derivatives, strict=True):
        for j, coefficient in design.items():
            results[j] = results.get(j, 0.0) + coefficient * derivative
    return results


@lru_cache(maxsize=64)
def build_row_model(key: RowModelKey) -> RowModel:
    return RowModel(key)


def build_row_module(key: RowModelKey) -> ModuleBuilder:
    return build_row_model(key).build_module()
