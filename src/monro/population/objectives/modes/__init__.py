"""Each subject's conditional mode, by a compiled Newton search with exact derivatives. `finder` is the interface."""
