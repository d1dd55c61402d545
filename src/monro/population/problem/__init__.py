"""A model bound to its data: the parameter vector, the compiled likelihood and the initial validation."""
