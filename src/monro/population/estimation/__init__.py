"""The estimation methods, as sequences of stages. `pipeline` runs them; docs/methods.md explains them."""
