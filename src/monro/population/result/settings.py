"""How a fit is run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypedDict

from monro.approximation import Kesten, Power, Schedule, WarmUp, convert_to_schedule, decode_schedule
from monro.errors import InputError
from monro.keywords import guard_keywords
from monro.storage.schema import JsonObject, Schema, map_fields
from monro.validation import set_frozen_fields, validate_integer, validate_positive

SAEM_METHODS = ("newton", "classic")
# Each of these maximises its own approximation to the likelihood.
APPROXIMATION_NAMES = {"fo": "FO", "foce": "FOCE", "focei": "FOCEI", "laplace": "Laplace"}
APPROXIMATE_METHODS = tuple(APPROXIMATION_NAMES)
METHODS = ("auto", *SAEM_METHODS, "quadrature", *APPROXIMATE_METHODS)
COVARIANCES = ("information", "sandwich", "scores")
EXACT_OBJECTIVE = "exact"
DEFAULT_GAINS: dict[str, Schedule] = {"newton": Kesten(Power(1.0, 0.7)), "classic": WarmUp(200, Power(1.0, 0.8))}
DEFAULT_ITERATIONS = {"newton": 200, "classic": 2000}
DEFAULT_STARTS = 5
_INTEGER_LIMITS = {"seed": (0, 2**63 - 1), "iterations": (1, 1_000_000), "starts": (0, 100)}

GainOption: TypeAlias = Schedule | float | str | Callable[[int], float] | None


class FitOptions(TypedDict, total=False):
    """The keywords of `fit`, other than those for reading data."""

    start: Mapping[str, float] | None
    method: str
    covariance: str
    check_exact: bool
    gain: GainOption
    iterations: int | None
    starts: int
    seed: int
    threads: int | None
    tolerance: float
    progress: bool


@guard_keywords
@dataclass(frozen=True)
class Settings:
    """The options that a fit was run with.

    Attributes
    ----------
    method
        The method that was requested, as in `fit`. `Fit.route` says how the likelihood was computed.
    gain
        The gain schedule, which only SAEM uses.
    seed
        The seed of all random draws.
    iterations
        The limit on iterations.
    starts
        The number of starts.
    tolerance
        The requested relative tolerance of the ODE solver.
    covariance
        The source of the standard errors: `"information"`, `"sandwich"` or `"scores"`.
    check_exact
        Whether an approximate method measures the distance to the maximum of the exact likelihood.
    """

    method: str
    gain: Schedule
    seed: int
    iterations: int
    starts: int
    tolerance: float
    covariance: str = "information"
    check_exact: bool = True

    def __post_init__(self) -> None:
        validate_choice("method", self.method, METHODS)
        validate_choice("covariance", self.covariance, COVARIANCES)
        if self.check_exact not in (True, False):
            raise InputError(f"check_exact is {self.check_exact!r}; it must be True or False.")
        set_frozen_fields(self, check_exact=bool(self.check_exact))
        for name, limits in _INTEGER_LIMITS.items():
            set_frozen_fields(self, **{name: validate_integer(name, getattr(self, name), *limits)})
        if not 1e-12 <= validate_positive("tolerance", self.tolerance) <= 1e-4:
            raise InputError(
                f"tolerance={self.tolerance:g} is not possible in a fit; give a number from 1e-12 to 1e-4."
            )

    @property
    def refit_method(self) -> str:
        """The method of a fit that starts from this one, which has the same objective."""
        return "newton" if self.method == "classic" else self.method

    def build_refit_options(self, starts: int, seed: int) -> FitOptions:
        """Return the keywords of `fit` for a continuation with the same objective and standard errors.

        Parameters
        ----------
        starts
            The continuation's number of starts.
        seed
            Its seed.

        Returns
        -------
        dict
            Those two, `method`, `covariance`, `check_exact` and `tolerance`.
        """
        return FitOptions(
            method=self.refit_method,
            covariance=self.covariance,
            check_exact=self.check_exact,
            tolerance=self.tolerance,
            starts=starts,
            seed=seed,
        )


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name}={value!r} is not known; use one of {', '.join(map(repr, choices))}.")


def get_objective_name(method: str) -> str:
    """Return the name of the function that `method` maximises. Only values of one such function are comparable."""
    return method if method in APPROXIMATE_METHODS else EXACT_OBJECTIVE


def resolve_settings(
    method: str,
    covariance: str,
    check_exact: bool,
    seed: int,
    tolerance: float,
    starts: int = 0,
    gain: GainOption = None,
    iterations: int | None = None,
) -> Settings:
    """Return the settings for the user's options. A `gain` selects SAEM, and None is the method's default."""
    validate_choice("method", method, METHODS)
    if gain is not None and method == "auto":
        method = "newton"
    if gain is not None and method not in SAEM_METHODS:
        raise InputError(f"method={method!r} is deterministic and has no gain. Omit gain, or use method='newton'.")
    defaults = method if method in SAEM_METHODS else "newton"
    schedule = DEFAULT_GAINS[defaults] if gain is None else convert_to_schedule(gain)
    max_iterations = DEFAULT_ITERATIONS[defaults] if iterations is None else iterations
    return Settings(method, schedule, seed, max_iterations, starts, tolerance, covariance, check_exact)


_SCHEMA = Schema(
    Settings,
    "settings",
    map_fields("method", "gain", "seed", "iterations", "starts", "tolerance", "covariance", "check_exact"),
)


def encode_settings(settings: Settings) -> JsonObject:
    return _SCHEMA.extract_fields(settings) | {"gain": settings.gain.to_dict()}


def decode_settings(stored: JsonObject) -> Settings:
    return _SCHEMA.build_instance({**stored, "gain": decode_schedule(stored["gain"])})
