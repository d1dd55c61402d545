"""Roots of noisy functions: the Robbins-Monro solver, and convergence checks for a user's own recursion."""
