"""Solvers for the states of a model: exact for linear equations, adaptive for all others."""
