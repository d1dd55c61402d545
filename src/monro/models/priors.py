"""Priors on population parameters, as penalties on -2LL that are 0 at the prior's mode.

A penalty is a function of the parameters' values, with no Jacobian, so it does not depend on the coordinates of a fit.
It is computed in two stages, of which the second has exact derivatives: values to *standardised values*, and those to
the penalty. Arrays may have leading axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.errors import ModelError
from monro.models.parameter_id import ParameterId, format_sd_label
from monro.models.parameter_index import ParameterIndex
from monro.models.parameters import Parameter, select_scale

_Array: TypeAlias = NDArray[np.float64]
# Label -> value on the natural scale, for every population parameter.
Values: TypeAlias = Mapping[str, _Array]


class PenaltyDerivatives(NamedTuple):
    """With respect to the standardised values. The expected Hessian is positive semi-definite."""

    gradient: _Array
    hessian: _Array
    expected_hessian: _Array


@dataclass(frozen=True)
class GaussianPenalty:
    """A multivariate normal prior. Create one with `mo.NormalPrior` or `mo.LogNormalPrior`.

    Attributes
    ----------
    labels
        The population parameters.
    centres
        Their most probable values, on the natural scale.
    sds
        Their SDs, on the scales that `bounds` select.
    correlations
        The correlation of each pair of `labels`, by rows of the upper triangle.
    bounds
        For each label, the range (low, high) that the normal distribution is mapped to.
    """

    labels: tuple[str, ...]
    centres: tuple[float, ...]
    sds: tuple[float, ...]
    correlations: tuple[float, ...]
    bounds: tuple[tuple[float, float], ...]

    nonmem_offset = 0.0

    def __post_init__(self) -> None:
        for label, centre, (low, high) in zip(self.labels, self.centres, self.bounds, strict=True):
            if not low < centre < high:
                raise ModelError(f"The prior of {label} has the centre {centre:g}, outside ({low:g}, {high:g}).")
        _factorise_covariance(self.labels, self.sds, self.correlations)

    @cached_property
    def _transforms(self) -> list[Parameter]:
        return [
            Parameter(label, select_scale(low, high), centre, low=low, high=high)
            for label, centre, (low, high) in zip(self.labels, self.centres, self.bounds, strict=True)
        ]

    @cached_property
    def _factor(self) -> _Array:
        return _factorise_covariance(self.labels, self.sds, self.correlations)

    def resolve_labels(self, index: ParameterIndex, resolve_name: Callable[[str], str]) -> GaussianPenalty:
        labels = _resolve_distinct(self.labels, resolve_name)
        for label, (low, high) in zip(labels, self.bounds, strict=True):
            if (declared := index.get_transform(label)).low < low or declared.high > high:
                raise ModelError(
                    f"The prior of {label} covers ({low:g}, {high:g}), but {label} is declared on ({declared.low:g}, "
                    f"{declared.high:g}). Declare it with the prior's bounds, or use mo.NormalPrior without bounds."
                )
        return replace(self, labels=labels)

    def standardise_values(self, values: Values) -> _Array:
        offsets = [p.convert_to_normal(values[p.name]) - p.convert_to_normal(p.start) for p in self._transforms]
        standardised: _Array = np.stack(offsets, axis=-1) @ np.linalg.inv(self._factor).T
        return standardised

    def compute_penalty(self, standardised: _Array) -> _Array:
        penalty: _Array = (standardised**2).sum(axis=-1)
        return penalty

    def compute_derivatives(self, standardised: _Array) -> PenaltyDerivatives:
        hessian = 2 * np.eye(len(standardised))
        return PenaltyDerivatives(2 * standardised, hessian, hessian)

    def resample_centre(self, rng: np.random.Generator) -> GaussianPenalty:
        """Return the prior that a repetition of the study behind this one might have given."""
        offsets = self._factor @ rng.normal(size=len(self.labels))
        centres = [
            np.clip(p.convert_to_natural(p.convert_to_normal(p.start) + x), *np.nextafter([p.low, p.high], p.start))
            for p, x in zip(self._transforms, offsets, strict=True)
        ]
        return replace(self, centres=tuple(map(float, centres)))


@dataclass(frozen=True)
class WishartPenalty:
    """An inverse Wishart prior. Create one with `mo.InverseWishartPrior`.

    Attributes
    ----------
    labels
        The SDs of the covariance matrix.
    sds
        Their most probable values.
    correlations
        The most probable correlation of each pair of `labels`, by rows of the upper triangle.
    df
        The number of independent vectors that the prior is worth.
    correlation_parameters
        The parameters that are those correlations. If empty, they are the random effects' own.
    """

    labels: tuple[str, ...]
    sds: tuple[float, ...]
    correlations: tuple[float, ...]
    df: float
    correlation_parameters: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = ", ".join(self.labels)
        if not 0 < self.df < math.inf:
            raise ModelError(f"The prior of {names} has df={self.df:g}, but df must be positive and finite.")
        if len(self.correlation_parameters) not in (0, len(self.correlations)):
            raise ModelError(f"The prior of {names} needs {len(self.correlations)} correlation_parameters, or none.")
        _factorise_covariance(self.labels, self.sds, self.correlations)

    @cached_property
    def _factor(self) -> _Array:
        return _factorise_covariance(self.labels, self.sds, self.correlations)

    @property
    def nonmem_offset(self) -> float:
        """NONMEM's term at the mode: it adds df (log det Ω + trace(mode / Ω)) to its objective."""
        return self.df * (2 * float(np.log(self._factor.diagonal()).sum()) + len(self.labels))

    def resolve_labels(self, index: ParameterIndex, resolve_name: Callable[[str], str]) -> WishartPenalty:
        labels = _resolve_distinct(self.labels, resolve_name)
        if others := [label for label in labels if index.get_transform(label).low < 0]:
            raise ModelError(
                f"An inverse Wishart prior is on SDs, such as sd(cl) or a mo.Positive residual SD, but {others[0]} may "
                "be negative."
            )
        if names := [label for label in labels if format_sd_label(label) in index.ids]:
            raise ModelError(
                f"An inverse Wishart prior is on SDs, but {names[0]} is the typical value of a parameter with a random "
                f"effect. Write {format_sd_label(names[0])!r} for its SD, or give {names[0]} a mo.LogNormalPrior."
            )
        return replace(
            self, labels=labels, correlation_parameters=tuple(map(resolve_name, self.correlation_parameters))
        )

    def standardise_values(self, values: Values) -> _Array:
        """Return the entries of the covariance matrix, in the basis in which the mode is the identity."""
        sds = np.stack([values[label] for label in self.labels], axis=-1)
        matrix, inverse = (
            np.zeros((*sds.shape, len(self.labels))) + np.eye(len(self.labels)),
            np.linalg.inv(self._factor),
        )
        for pair_index, (i, j) in enumerate(itertools.combinations(range(len(self.labels)), 2)):
            label = next((x for x in self._list_correlation_labels(pair_index, i, j) if x in values), None)
            matrix[..., i, j] = matrix[..., j, i] = 0 if label is None else values[label]
        standardised: _Array = inverse @ (matrix * sds[..., :, None] * sds[..., None, :]) @ inverse.T
        return standardised.reshape(*sds.shape[:-1], len(self.labels) ** 2)

    def _list_correlation_labels(self, pair_index: int, i: int, j: int) -> list[str]:
        if self.correlation_parameters:
            return [self.correlation_parameters[pair_index]]
        first, second = (ParameterId.parse_label(self.labels[k]) for k in (i, j))
        if (first.kind, second.kind, first.level) != ("sd", "sd", second.level):
            return []
        return [
            ParameterId("correlation", x, first.level).label for x in itertools.permutations(first.names + second.names)
        ]

    def compute_penalty(self, standardised: _Array) -> _Array:
        matrices = standardised.reshape(*standardised.shape[:-1], *self._factor.shape)
        eigenvalues = np.linalg.eigvalsh(np.where(np.isfinite(matrices), matrices, 0))
        with np.errstate(all="ignore"):
            terms = np.where(eigenvalues > 0, 1 / eigenvalues + np.log(eigenvalues) - 1, np.inf)
        penalty: _Array = self.df * terms.sum(axis=-1)
        return penalty

    def compute_derivatives(self, standardised: _Array) -> PenaltyDerivatives:
        inverse = np.linalg.inv(standardised.reshape(self._factor.shape))
        square, expected = inverse @ inverse, self.df * np.kron(inverse, inverse)
        hessian = self.df * (np.kron(inverse, square) + np.kron(square, inverse)) - expected
        return PenaltyDerivatives(self.df * (inverse - square).ravel(), hessian, expected)

    def resample_centre(self, rng: np.random.Generator) -> WishartPenalty:
        """Return the prior that a repetition of the study behind this one might have given."""
        from scipy.stats import wishart

        if self.df < len(self.labels):
            raise ModelError(
                f"The prior of {', '.join(self.labels)} has df={self.df:g}, too few to resample a matrix of size "
                f"{len(self.labels)}. Raise df to that size, or use a profile in place of the bootstrap."
            )
        matrix = np.atleast_2d(wishart.rvs(self.df, self._factor @ self._factor.T / self.df, random_state=rng))
        sds = np.sqrt(matrix.diagonal())
        correlations = _convert_correlations(matrix / np.outer(sds, sds), self.labels)
        return replace(self, sds=tuple(sds.tolist()), correlations=correlations)


Prior: TypeAlias = GaussianPenalty | WishartPenalty


def resolve_priors(
    priors: Prior | Sequence[Prior], index: ParameterIndex, resolve_name: Callable[[str], str]
) -> tuple[Prior, ...]:
    """Return `priors` with canonical labels. Raise `ModelError` if one does not suit the parameters of `index`."""
    entries = priors if isinstance(priors, list | tuple) else [priors]
    if others := [entry for entry in entries if not isinstance(entry, Prior)]:
        raise ModelError(f"{others[0]!r} is not a prior. Write, for example, mo.NormalPrior({{'cl': (2.0, 0.3)}}).")
    return tuple(entry.resolve_labels(index, resolve_name) for entry in entries if isinstance(entry, Prior))


def _resolve_distinct(names: Sequence[str], resolve_name: Callable[[str], str]) -> tuple[str, ...]:
    if len(set(labels := tuple(map(resolve_name, names)))) < len(labels):
        raise ModelError(f"The prior of {', '.join(names)} names one parameter twice.")
    return labels


def _factorise_covariance(labels: Sequence[str], sds: Sequence[float], correlations: Sequence[float]) -> _Array:
    for label, sd in zip(labels, sds, strict=True):
        if not 0 < sd < math.inf:
            raise ModelError(f"The prior of {label} has the SD {sd:g}, but it must be positive and finite.")
    matrix = np.eye(len(labels))
    matrix.T[np.triu_indices(len(labels), 1)] = correlations
    try:
        factor: _Array = np.array(sds)[:, None] * np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ModelError(
            f"The correlation matrix of the prior of {', '.join(labels)} is not positive definite."
        ) from None
    return factor


def _convert_numbers(numbers: object, shape: tuple[int, ...], requirement: str) -> _Array:
    try:
        array = np.array(numbers, float)
    except (TypeError, ValueError):
        array = None
    if array is None or array.shape != shape or np.isnan(array).any():
        raise ModelError(f"{requirement}, not {numbers!r}.")
    return array


def _convert_correlations(correlation: ArrayLike, labels: Sequence[str]) -> tuple[float, ...]:
    size = len(labels)
    requirement = (
        f"The correlation of the prior of {', '.join(labels)} must be a number or a {size} x {size} correlation matrix"
    )
    if isinstance(correlation, int | float):
        return (float(_convert_numbers(correlation, (), requirement)),) * math.comb(size, 2)
    matrix = _convert_numbers(correlation, (size, size), requirement)
    if not (np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
        raise ModelError(f"{requirement}, which is symmetric and has 1 on its diagonal.")
    return tuple(matrix[np.triu_indices(size, 1)].tolist())


def _list_labels(entries: object, example: str) -> tuple[str, ...]:
    if not (isinstance(entries, Mapping) and entries):
        raise ModelError(f"A prior takes a dict by label, such as {example}, not {entries!r}.")
    return tuple(map(str, entries))


def NormalPrior(
    values: Mapping[str, tuple[float, float]],
    *,
    correlation: ArrayLike = 0.0,
    bounds: Mapping[str, tuple[float, float]] | None = None,
) -> GaussianPenalty:
    """Declare a normal prior, as NONMEM's `$THETAP` and `$THETAPV` do.

    Parameters
    ----------
    values
        Label -> (mean, SD), both in the parameter's unit, whichever way the parameter is declared.
    correlation
        The correlation matrix of the prior, in the order of `values`, or one number for every pair.
    bounds
        Label -> (low, high), for a prior that is normal on the log or logit scale of that range. The SD is then on
        that scale, and the mean becomes the median.

    Returns
    -------
    GaussianPenalty
        An entry for `priors=` of `mo.model`, or for `Model.with_priors`.

    Raises
    ------
    ModelError
        If an SD is not positive, or `correlation` is not positive definite.
    """
    labels, bounds = _list_labels(values, "{'cl': (2.0, 0.3)}"), bounds or {}
    if unknown := set(bounds) - set(labels):
        raise ModelError(f"bounds= names {', '.join(sorted(unknown))}, but the prior is on {', '.join(labels)}.")
    pairs = [
        _convert_numbers(values[x], (2,), f"The prior of {x} must be a pair (centre, SD)").tolist() for x in values
    ]
    ranges = [
        _convert_numbers(bounds.get(x, (-math.inf, math.inf)), (2,), f"The bounds of {x} must be a pair").tolist()
        for x in labels
    ]
    centres, sds = zip(*pairs, strict=True)
    correlations = _convert_correlations(correlation, labels)
    return GaussianPenalty(labels, centres, sds, correlations, tuple((low, high) for low, high in ranges))


def LogNormalPrior(values: Mapping[str, tuple[float, float]], *, correlation: ArrayLike = 0.0) -> GaussianPenalty:
    """Declare a normal prior on the logarithms of positive parameters.

    Parameters
    ----------
    values
        Label -> (median, SD of the logarithm). A small SD is a relative standard error.
    correlation
        The correlation matrix of the logarithms, in the order of `values`, or one number for every pair.

    Returns
    -------
    GaussianPenalty
        An entry for `priors=` of `mo.model`, or for `Model.with_priors`.

    Raises
    ------
    ModelError
        If a median or an SD is not positive, or `correlation` is not positive definite.
    """
    bounds = dict.fromkeys(_list_labels(values, "{'cl': (2.0, 0.3)}"), (0.0, math.inf))
    return NormalPrior(values, correlation=correlation, bounds=bounds)


def InverseWishartPrior(
    sds: Mapping[str, float], *, df: float, correlation: ArrayLike = 0.0, correlation_parameters: Sequence[str] = ()
) -> WishartPenalty:
    """Declare an inverse Wishart prior on a covariance matrix, as NONMEM's `$OMEGAP` and `$SIGMAP` do.

    Parameters
    ----------
    sds
        Label -> most probable SD. A label is a random effect's, such as `sd(cl)`, or a residual SD's name.
    df
        The number of subjects, occasions or observations that the prior is worth, as in `$OMEGAPD`. For an SD with the
        relative standard error r, it is 1 / (2 r²).
    correlation
        The most probable correlation matrix, in the order of `sds`, or one number for every pair.
    correlation_parameters
        For residual SDs whose errors are correlated: the parameter that is the correlation of each pair, by rows of
        the upper triangle.

    Returns
    -------
    WishartPenalty
        An entry for `priors=` of `mo.model`, or for `Model.with_priors`.

    Raises
    ------
    ModelError
        If an SD or `df` is not positive, or `correlation` is not positive definite.
    """
    labels = _list_labels(sds, "{'sd(cl)': 0.3}")
    modes = tuple(float(_convert_numbers(sds[x], (), f"The prior SD of {x} must be a number")) for x in sds)
    df = float(_convert_numbers(df, (), "df must be a number"))
    names = (correlation_parameters,) if isinstance(correlation_parameters, str) else tuple(correlation_parameters)
    return WishartPenalty(labels, modes, _convert_correlations(correlation, labels), df, names)
