"""Estimation by stochastic approximation.

The names listed in `__init__.pyi` are imported on first use, so that a program pays only for what it needs.
"""

import lazy_loader

from monro.keywords import guard_lazy_exports
from monro.storage import fingerprint as _fingerprint  # noqa: F401  # It records the time of the import.

_import_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = guard_lazy_exports(__name__, _import_export)
__all__.remove("__version__")
