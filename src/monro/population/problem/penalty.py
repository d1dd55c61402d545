"""The priors of the user's model, as a function of the fitted model's theta."""

from __future__ import annotations

import numpy as np

from monro.errors import ModelError
from monro.optimisation.arrays import Array, make_symmetric
from monro.optimisation.differences import estimate_hessian
from monro.optimisation.objective import Derivatives
from monro.population.problem.correlations import compute_logit_changes
from monro.population.problem.preconditioning import Preconditioner

# Finite differences, in standard errors and at most as a fraction of a coordinate's magnitude; and the least fraction.
_STEP, _MIN_RELATIVE_STEP = 1e-3, 1e-7


class Penalty:
    """What the priors add to -2LL. Raises `ModelError` if that is infinite at the starting values."""

    def __init__(self, preconditioner: Preconditioner) -> None:
        self._preconditioner, self.coordinates = preconditioner, preconditioner.fitted.coordinates
        self._priors = preconditioner.user.model.priors
        self.label_count = sum(len(prior.labels) for prior in self._priors)
        for prior, standardised in zip(self._priors, self._standardise(self.coordinates.initial_theta), strict=True):
            if not np.isfinite(prior.compute_penalty(standardised)):
                raise ModelError(
                    f"The prior of {', '.join(prior.labels)} gives the starting or fixed values no probability. Use "
                    "positive SDs and a positive definite matrix, or remove the prior."
                )

    def compute_values(self, thetas: Array) -> Array:
        """Return the penalty at `thetas`, which may have leading axes."""
        terms = [prior.compute_penalty(x) for prior, x in zip(self._priors, self._standardise(thetas), strict=True)]
        return np.asarray(sum(terms))

    def compute_derivatives(self, theta: Array, information: Array, has_hessian: bool = False) -> Derivatives:
        """Return the derivatives of the log prior, as one unit. `information` (a diagonal) gives the step sizes.

        Only the map from theta to the standardised values is differenced, so a narrow prior needs no smaller step.
        """
        coordinates = self.coordinates
        magnitudes = np.where(coordinates.is_bounded, 1, np.maximum(np.abs(theta), coordinates.magnitudes))
        min_steps = _MIN_RELATIVE_STEP * np.maximum(np.abs(theta), coordinates.is_bounded)
        steps = np.maximum(_STEP / np.fmax(np.sqrt(np.abs(information)), 1 / magnitudes), min_steps)

        def standardise_offsets(offsets: Array) -> list[Array]:
            return self._standardise(self._apply_offsets(theta, offsets))

        offsets = np.vstack([np.zeros(len(theta)), np.diag(steps), -np.diag(steps)])
        score, is_used, gradients = np.zeros(len(theta)), np.zeros(len(theta), bool), []
        scoring, observed = np.zeros((2, len(theta), len(theta)))
        for prior, standardised in zip(self._priors, standardise_offsets(offsets), strict=True):
            upper, lower = np.split(standardised[1:], 2)
            jacobian, derivatives = (upper - lower) / (2 * steps[:, None]), prior.compute_derivatives(standardised[0])
            score -= jacobian @ derivatives.gradient / 2
            scoring += jacobian @ derivatives.expected_hessian @ jacobian.T / 2
            observed += jacobian @ derivatives.hessian @ jacobian.T / 2
            is_used |= jacobian.any(axis=1)
            gradients.append(derivatives.gradient)
        if not has_hessian:
            return Derivatives(score[None], make_symmetric(scoring))

        def compute_linear_term(offsets: Array) -> Array:
            return np.asarray(sum(x @ g for x, g in zip(standardise_offsets(offsets), gradients, strict=True)) / 2)

        observed += estimate_hessian(compute_linear_term, steps * is_used)
        return Derivatives(score[None], make_symmetric(scoring), None, make_symmetric(observed))

    def _apply_offsets(self, theta: Array, offsets: Array) -> Array:
        """The observed information is for steps that are linear in variances and correlations."""
        is_variance, is_correlation = self.coordinates.is_variance, self.coordinates.is_correlation
        thetas = theta + offsets
        thetas[..., is_variance] = theta[is_variance] + np.log1p(offsets[..., is_variance])
        logits = theta[is_correlation]
        thetas[..., is_correlation] = logits + compute_logit_changes(logits, offsets[..., is_correlation])
        return thetas

    def _standardise(self, thetas: Array) -> list[Array]:
        user = self._preconditioner.user
        index, natural = user.model.parameter_index, self._preconditioner.convert_to_values(thetas)
        values = {label: np.full(thetas.shape[:-1], start) for label, start in index.starts.items()}
        values |= index.expand_shared(dict(zip(user.names, np.moveaxis(natural, -1, 0), strict=True)))
        return [prior.standardise_values(values) for prior in self._priors]
