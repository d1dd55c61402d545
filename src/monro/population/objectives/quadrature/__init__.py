"""The exact marginal log-likelihood by adaptive Gauss-Hermite quadrature, with its error checked."""
