"""The marginal log-likelihood of a population model, as an `Objective` for the optimiser."""
