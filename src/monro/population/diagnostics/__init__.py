"""Goodness-of-fit diagnostics: residuals, individual estimates and predictive checks."""
