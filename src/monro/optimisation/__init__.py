"""Maximisation of any log-likelihood, exact or Monte Carlo. This package knows no model.

An `Objective` evaluates, `take_step` takes one trust-region step, `run_iterations` repeats a step, and
`assess_convergence` gives the verdict. `stages` combines them into Fisher scoring and Newton refinement.
"""
