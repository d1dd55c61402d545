"""THETA, ETA and EPS as the parameters of a `Model`, with names from the comments."""

from __future__ import annotations

import itertools
import keyword
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from monro.compiler import Expr, Value, convert_to_expr, find_symbols
from monro.frontends.nonmem.initial_values import (
    Block,
    Theta,
    assemble_matrix,
    convert_to_correlations,
    iterate_block_indices,
)
from monro.frontends.nonmem.invariance import find_individual_parameters
from monro.frontends.nonmem.parameter_map import ParameterMap, ParameterValues
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import get_key, get_kind, make_leaf
from monro.models import Model, ModelBuilder
from monro.models.parameter_id import ParameterId, format_sd_label
from monro.models.parameters import Fraction, Normal, Parameter, Positive, Real, Scale
from monro.models.priors import InverseWishartPrior, NormalPrior, Prior

_MAX_NAME_LENGTH, _MAX_WORD_COUNT = 24, 3
_BOUNDS: dict[Scale, tuple[float, float]] = {"identity": (-math.inf, math.inf), "log": (0, math.inf), "logit": (0, 1)}
# The numbering that precedes a name, as in "1 - CL", "th3: CL" and "THETA(2) V".
_NUMBERING = re.compile(r"^\W*((THETA|TH|OMEGA|OM|ETA|SIGMA|EPS)?[\s_(]*\d+(,\d+)?\)?(?![^\W_])[\W_]*)?", re.IGNORECASE)


def derive_name(comment: str) -> str:
    """Return an identifier from the first field of a comment that has one, without units and remarks; or ""."""
    for text in comment.split(";"):
        text = re.split(r"\s[(\[]|[,:=]|\s-+\s", _NUMBERING.sub("", text))[0]
        words = re.findall(r"[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*", text)[:_MAX_WORD_COUNT]
        name = "_".join(words)[:_MAX_NAME_LENGTH].rstrip("_")
        if name.isidentifier() and not re.fullmatch(r"\s*\[[PFAC]\]\s*", text := comment.upper()):
            return name
    return ""


def get_initial_values(specification: Specification) -> ParameterValues:
    matrices = [assemble_matrix(specification.eta_blocks), assemble_matrix(specification.eps_blocks)]
    theta = np.array([theta.initial for theta in specification.thetas])
    return ParameterValues(theta, *matrices[:: -1 if specification.is_single_subject else 1])


def _iterate_elements(blocks: Sequence[Block]) -> Iterator[tuple[Block, tuple[int, int], tuple[int, int]]]:
    """Yield each nonzero element of a lower triangle: its block, its index, and the index that it repeats."""
    source_start = 0
    for block, indices in iterate_block_indices(blocks):
        source_start = source_start if block.is_same else indices.start
        for row, column in zip(*np.nonzero(np.tril(block.initial)), strict=True):
            yield block, (indices[row], indices[column]), (source_start + int(row), source_start + int(column))


def list_zero_leaves(specification: Specification) -> list[Expr]:
    """Return the ETAs and EPSs whose variance is 0."""
    return [
        make_leaf("ETA" if blocks is specification.eta_blocks else "EPS", index + 1)
        for blocks in (specification.eta_blocks, specification.eps_blocks)
        for index in np.flatnonzero(np.diag(assemble_matrix(blocks)) == 0)
    ]


class Declarations:
    """Declares the parameters that the formulas `roots` use. No parameter gets one of `reserved_names`.

    Attributes
    ----------
    replacements
        Each THETA, ETA, OMEGA and SIGMA leaf -> its formula in the parameters.
    residual_sds, residual_correlations
        The formulas of SIGMA, by index from 0.
    """

    def __init__(
        self, specification: Specification, builder: ModelBuilder, roots: Sequence[Expr], reserved_names: Iterable[str]
    ) -> None:
        self._specification, self._builder = specification, builder
        self._used_names = {name.upper() for name in (*reserved_names, "TIME", "DV", "MO")}
        self._leaves = set(find_symbols(roots))
        self.replacements: dict[Expr, Value] = {}
        self.residual_sds: dict[int, Expr] = {}
        self.residual_correlations: dict[tuple[int, int], Expr] = {}
        self._theta_labels: dict[int, str] = {}
        self._effect_labels: dict[int, str] = {}
        self._eta_labels: dict[tuple[int, int], str] = {}
        self._eps_labels: dict[tuple[int, int], str] = {}
        self._declare_effects(roots)
        self._declare_residuals()

    def _add_parameter(self, names: Iterable[str], default_name: str, declaration: Parameter) -> Expr:
        name = next(filter(None, names), default_name)
        if name.upper() in self._used_names or keyword.iskeyword(name):
            name = f"{name}_{default_name}"
        while name.upper() in self._used_names:
            name += "_"
        self._used_names.add(name.upper())
        return self._builder.add_parameter(name, declaration)

    def _declare_effects(self, roots: Sequence[Expr]) -> None:
        specification, thetas = self._specification, self._specification.thetas
        sds = np.sqrt(np.diag(assemble_matrix(specification.eta_blocks))).tolist()
        etas = [leaf for number in range(1, len(sds) + 1) if (leaf := make_leaf("ETA", number)) in self._leaves]
        scales = {make_leaf("THETA", number): _list_scales(theta) for number, theta in enumerate(thetas, 1)}
        subject_etas = [eta for eta in etas if int(get_key(eta)) not in specification.levels]
        partners = {
            theta: (eta, scale) for eta, theta, scale in find_individual_parameters(roots, subject_etas, scales)
        }
        line_counts = dict.fromkeys((theta.line for theta in thetas), 0)
        for theta in thetas:
            line_counts[theta.line] += 1
        for index, (leaf, theta) in enumerate(zip(scales, thetas, strict=True)):
            if leaf not in self._leaves:
                continue
            declaration = _declare_theta(theta)
            if leaf in partners:
                eta, scale = partners[leaf]
                low, high = _BOUNDS[scale]
                declaration = replace(declaration, scale=scale, low=low, high=high, sd=sds[int(get_key(eta)) - 1])
            names = (theta.label, derive_name(theta.line.comment) if line_counts[theta.line] == 1 else "")
            self.replacements[leaf] = symbol = self._add_parameter(names, f"THETA{index + 1}", declaration)
            self._theta_labels[index] = symbol.data
            if leaf in partners:
                self.replacements[eta], self._effect_labels[int(get_key(eta)) - 1] = 0.0, symbol.data
        row_names = _list_row_names(specification.eta_blocks)
        for eta in (eta for eta in etas if eta not in self.replacements):
            index = int(get_key(eta)) - 1
            level = specification.levels.get(index + 1)
            declaration = Normal(
                0, 0 if level else sds[index], fixed=True, groups={level: sds[index]} if level else None
            )
            self.replacements[eta] = symbol = self._add_parameter(row_names[index], f"ETA{index + 1}", declaration)
            self._effect_labels[index] = symbol.data
        for block, (row, column), _ in _iterate_elements(specification.eta_blocks):
            if row in self._effect_labels and column in self._effect_labels:
                first, second, level = (
                    self._effect_labels[column],
                    self._effect_labels[row],
                    specification.levels.get(row + 1),
                )
                if row != column and (level or column + 1 in specification.levels):
                    raise block.lines[0].build_error("The ETAs of $LEVEL cannot be correlated. Make them diagonal.")
                label = (
                    format_sd_label(first, level)
                    if row == column
                    else ParameterId("correlation", (first, second)).label
                )
                self._eta_labels[row, column] = label
        self._replace_omega_elements()

    def _replace_omega_elements(self) -> None:
        blocks = self._specification.eta_blocks
        omega, free_indices = (
            assemble_matrix(blocks),
            {x for block, x, _ in _iterate_elements(blocks) if not block.is_fixed},
        )
        for leaf in (leaf for leaf in self._leaves if get_kind(leaf) == "OMEGA"):
            if (index := _parse_index(leaf)) in free_indices:
                raise self._specification.get_line("OMEGA").build_error(
                    f"The likelihood uses OMEGA({index[0] + 1},{index[1] + 1}) in a formula, which is possible only if "
                    "it is fixed. Fix it to 1, and multiply the ETA by a THETA that is its SD."
                )
            self.replacements[leaf] = float(omega[index])

    def _declare_residuals(self) -> None:
        blocks = self._specification.eps_blocks
        sigma, row_names = assemble_matrix(blocks), _list_row_names(blocks)
        elements = [_parse_index(leaf) for leaf in self._leaves if get_kind(leaf) == "SIGMA"]
        used = {*itertools.chain(*elements), *(int(get_key(x)) - 1 for x in self._leaves if get_kind(x) == "EPS")}
        symbols: dict[tuple[int, int], Expr] = {}
        for block, (row, column), source in _iterate_elements(blocks):
            if not (row in used and column in used):
                continue
            if row == column and block.is_fixed and sigma[row, row] == 1:
                self.residual_sds[row] = convert_to_expr(1.0)
                continue
            if source not in symbols and row == column:
                declaration = Positive(math.sqrt(sigma[row, row]), fixed=block.is_fixed)
                symbols[source] = self._add_parameter(row_names[source[0]], f"EPS{row + 1}_SD", declaration)
            elif source not in symbols:
                declaration = Fraction(convert_to_correlations(sigma)[row, column], low=-1, fixed=block.is_fixed)
                symbols[source] = self._add_parameter((), f"EPS{column + 1}_EPS{row + 1}_CORR", declaration)
            self._eps_labels[row, column] = symbols[source].data
            if row == column:
                self.residual_sds[row] = symbols[source]
            else:
                self.residual_correlations[row, column] = symbols[source]
        for row, column in elements:
            correlation = 1.0 if row == column else self.residual_correlations.get((row, column), 0.0)
            scale = self.residual_sds.get(row, 0.0) * self.residual_sds.get(column, 0.0)
            self.replacements[make_leaf("SIGMA", f"{row + 1}_{column + 1}")] = correlation * scale

    def build_model(self, observations: object, source: str) -> tuple[Model, ParameterMap]:
        specification, labels = self._specification, self._eta_labels
        correlations = convert_to_correlations(assemble_matrix(specification.eta_blocks))
        correlated: dict[tuple[str, ...], float] = {
            (self._effect_labels[column], self._effect_labels[row]): float(correlations[row, column])
            for row, column in labels
            if row != column
        }
        repeats: dict[tuple[int, int], list[str]] = {}
        elements = [element for element in _iterate_elements(specification.eta_blocks) if element[1] in labels]
        for _, index, source_index in elements:
            repeats.setdefault(source_index, []).append(labels[index])
        model = self._builder.build_model(
            observations,
            correlated=correlated,
            shared=[tuple(group) for group in repeats.values() if len(group) > 1],
            priors=list(self._iterate_priors()),
            start_time="first row",
            source=source,
        )
        if fixed_labels := [labels[index] for block, index, _ in elements if block.is_fixed]:
            model = model.fixing(fixed_labels)
        matrix_labels = [{index: model.resolve_name(label) for index, label in labels.items()}, self._eps_labels]
        omega_labels, sigma_labels = matrix_labels[:: -1 if specification.is_single_subject else 1]
        values = get_initial_values(specification)
        return model, ParameterMap(values, self._theta_labels, omega_labels, sigma_labels, self._effect_labels)

    def _iterate_priors(self) -> Iterator[Prior]:
        if (priors := self._specification.priors) is None:
            return
        for block, indices in iterate_block_indices(priors.theta_blocks):
            if used := [k for k, index in enumerate(indices) if index in self._theta_labels and block.initial[k, k]]:
                values = {
                    self._theta_labels[indices[k]]: (priors.theta_means[indices[k]], math.sqrt(block.initial[k, k]))
                    for k in used
                }
                yield NormalPrior(values, correlation=convert_to_correlations(block.initial)[np.ix_(used, used)])
        yield from _iterate_wishart_priors(priors.omega_blocks, priors.omega_dfs, self._eta_labels, False)
        yield from _iterate_wishart_priors(priors.sigma_blocks, priors.sigma_dfs, self._eps_labels, True)


def _iterate_wishart_priors(
    blocks: Sequence[Block], dfs: Sequence[float], labels: Mapping[tuple[int, int], str], is_residual: bool
) -> Iterator[Prior]:
    distinct_blocks = [(block, indices) for block, indices in iterate_block_indices(blocks) if not block.is_same]
    for (block, indices), df in zip(distinct_blocks, dfs, strict=False):
        if used := [k for k, index in enumerate(indices) if (index, index) in labels]:
            sds = {labels[indices[k], indices[k]]: math.sqrt(block.initial[k, k]) for k in used}
            pairs = [(indices[row], indices[column]) for column, row in itertools.combinations(used, 2)]
            yield InverseWishartPrior(
                sds,
                df=df,
                correlation=convert_to_correlations(block.initial)[np.ix_(used, used)],
                correlation_parameters=[labels[pair] for pair in pairs if is_residual and pair in labels],
            )


def _parse_index(leaf: Expr) -> tuple[int, int]:
    row, column = get_key(leaf).split("_")
    return int(row) - 1, int(column) - 1


def _declare_theta(theta: Theta) -> Parameter:
    """`Real` takes no start on a bound, although a model may have one."""
    interior = min(max(theta.initial, math.nextafter(theta.low, math.inf)), math.nextafter(theta.high, -math.inf))
    return replace(Real(interior, low=theta.low, high=theta.high, fixed=theta.is_fixed), start=theta.initial)


def _list_scales(theta: Theta) -> list[Scale]:
    """Return the scales that contain `theta`. Unless it is fixed, their range must be its own."""
    return [
        scale
        for scale, (low, high) in _BOUNDS.items()
        if low < theta.initial < high and (theta.is_fixed or (low, high) == (theta.low, theta.high))
    ]


def _list_row_names(blocks: Sequence[Block]) -> list[tuple[str, str]]:
    """Return each row's label, and the name in its comment unless the line has another diagonal element."""
    lines = [line for block in blocks for line in block.lines]
    labels = [label for block in blocks for label in block.labels]
    return [
        (x, derive_name(line.comment) if lines.count(line) == 1 else "") for x, line in zip(labels, lines, strict=True)
    ]
