"""The installed version. It has its own module because importing `importlib.metadata` is slow."""

from importlib.metadata import version

__version__ = version("monro")
