"""Plots, as free functions of results, and the HTML pages. Importing this package loads nothing heavy."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
