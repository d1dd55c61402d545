"""The exact marginal likelihood of a model that is linear in its normal effects, with normal errors."""
