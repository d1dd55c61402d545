"""A trial's design: everything that its protocol fixes in advance."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property

from monro.allocation.baseline import Baseline, Variables, VariablesLike, validate_variables
from monro.allocation.inference import Alternative, validate_level
from monro.allocation.labels import validate_label
from monro.allocation.looks import Looks, LookSchedule, LooksLike
from monro.allocation.minimisation import Minimisation
from monro.allocation.orientation import ReversedRule
from monro.allocation.rule_parser import RULE_NAMES, parse_rule
from monro.allocation.rules import FairCoin, RatioRule, Rule
from monro.allocation.schemas import decode_rule, encode_rule
from monro.allocation.thompson import Thompson
from monro.allocation.urns import DropTheLoser
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import set_frozen_fields, validate_fraction, validate_integer, validate_positive

MAX_ARM_COUNT = 12
MAX_PATIENT_COUNT = 100_000


def _validate_choice(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise InputError(f"The setting {name} is {value!r}; it must be {' or '.join(map(repr, choices))}.")
    return value


def _validate_events(events: float, patient_count: int) -> float:
    if validate_positive("The number of events", events) <= 1:
        return float(events)
    return validate_integer("The number of events", events, 2, patient_count)


@dataclass(frozen=True, init=False)
class Design:
    """The design of a response-adaptive trial.

    Parameters
    ----------
    rule
        The allocation rule, or its text form such as `"erade:alpha=0.7"`.
    patients
        The number of patients, from the number of arms to 100,000.
    arms
        The number of arms (2 to 12, named A, B, ...), or their names. Effects are measured from the first arm.
    outcome
        `"binary"`, `"normal"` or `"time-to-event"`. The last needs a rule that uses no outcome, and a higher outcome
        is then a longer time.
    burn_in
        The number of patients per arm who are assigned in random order before the rule applies. For a rule that needs
        estimates, None gives a tenth of the trial, from 2 to 10 per arm; for other rules it gives 0. With strata, each
        stratum has its own burn-in, and the default is a tenth of the average stratum.
    better
        `"higher"` or `"lower"`: the outcomes that the rule favours, and the direction of a one-sided test.
    sided
        2 for two-sided tests, or 1 to test only whether an arm is better than the control, which is the first arm.
    level
        The significance level, over all looks and comparisons.
    comparisons
        `"global"` tests whether any arms differ. `"control"` tests each arm against the control, with the family-wise
        error held. None gives `"control"` with looks or a one-sided test, and otherwise `"global"`.
    control_share
        With three or more arms, a fixed allocation probability of the control after the burn-in. The rule divides the
        remainder among the other arms. None lets the rule allocate the control too.
    looks
        The interim looks: `Looks`, or its argument `at`, such as 3 for three equally spaced looks.
    strata
        The levels of each stratification factor, by its name. The rule runs separately for each combination of levels,
        except that `Minimisation` balances each factor. The tests and estimates are stratified.
    covariates
        Further baseline variables for which the analysis adjusts, and which the rule does not use: the names of numeric
        ones, or a mapping from each name to its levels or to None.
    events
        For time-to-event outcomes, the number of events at which the trial ends, or a fraction of `patients` up to 1.
        The looks fall at parts of it.

    Raises
    ------
    InputError
        If a value is out of range, two arm names are equal ignoring case, or `rule` does not support the design.
    """

    rule: Rule
    patients: int
    arms: int | tuple[str, ...]
    outcome: str
    burn_in: int | None
    # The stored form omits each field below at its default, so that the digests of older records do not change.
    better: str = "higher"
    sided: int = 2
    level: float = 0.05
    comparisons: str | None = None
    control_share: float | None = None
    looks: Looks | None = None
    strata: Variables = ()
    covariates: Variables = ()
    events: float | None = None

    def __init__(
        self,
        rule: Rule | str,
        patients: int,
        arms: int | Iterable[str | int] = 2,
        outcome: str = "binary",
        burn_in: int | None = None,
        *,
        better: str = "higher",
        sided: int = 2,
        level: float = 0.05,
        comparisons: str | None = None,
        control_share: float | None = None,
        looks: LooksLike | None = None,
        strata: VariablesLike | None = None,
        covariates: VariablesLike | None = None,
        events: float | None = None,
    ) -> None:
        if outcome not in ("binary", "normal", "time-to-event"):
            raise InputError(f"The outcome is {outcome!r}; it must be 'binary', 'normal' or 'time-to-event'.")
        arm_names = None
        if isinstance(arms, Iterable) and not isinstance(arms, str):
            arm_names = tuple(validate_label("An arm's name", name) for name in arms)
        arm_count = validate_integer(
            "The number of arms", arms if arm_names is None else len(arm_names), 2, MAX_ARM_COUNT
        )
        if arm_names and len({name.casefold() for name in arm_names}) < arm_count:
            raise InputError(f"The arms {', '.join(arm_names)} need different names.")
        rule = parse_rule(rule) if isinstance(rule, str) else rule
        if not isinstance(rule, Rule):
            raise InputError(f"{rule!r} is not a rule. Give one such as DBCD(), or its name: {RULE_NAMES}.")
        if outcome == "time-to-event" and not isinstance(rule, RatioRule):
            raise InputError(
                f"The rule {rule} cannot adapt to time-to-event outcomes. Use blocks, minimisation or fair, with a "
                "ratio if needed; or a binary outcome, such as survival to a fixed time, with a delay."
            )
        set_frozen_fields(
            self,
            rule=rule.resolve_defaults(arm_count, outcome == "binary"),
            patients=validate_integer("The number of patients", patients, arm_count, MAX_PATIENT_COUNT),
            arms=arm_names or arm_count,
            outcome=outcome,
            burn_in=None if burn_in is None else validate_integer("The burn-in per arm", burn_in, 0),
            better=_validate_choice("better", better, "higher", "lower"),
            sided=validate_integer("The number of sides of the test", sided, 1, 2),
            level=validate_level(level),
            comparisons=None
            if comparisons is None
            else _validate_choice("comparisons", comparisons, "global", "control"),
            control_share=None if control_share is None else validate_fraction("The control's share", control_share),
            looks=looks if looks is None or isinstance(looks, Looks) else Looks(looks),
            strata=validate_variables("strata", strata),
            covariates=validate_variables("covariates", covariates),
            events=None if events is None else _validate_events(events, patients),
        )
        self._validate_combinations()
        if self.burn_in_length > self.patients:
            raise InputError(
                f"A burn-in of {self.burn_in} per arm takes {self.burn_in_length} patients, and the trial has only "
                f"{self.patients}. Give at most {self.patients // arm_count} per arm."
            )
        self.rule.build_lookup_table(self)  # Raises for a gain above 1.
        self._validate_comparisons()

    def _validate_combinations(self) -> None:
        rule, factor_count = self.rule, len(self.baseline.factors)
        if self.events and not self.is_time_to_event:
            raise InputError("The setting events needs outcome='time-to-event'; other trials end at their patients.")
        if self.is_time_to_event and self.looks and not self.events:
            raise InputError("The looks of a time-to-event trial fall at numbers of events; give events too.")
        if self.control_share and (self.is_time_to_event or (isinstance(rule, RatioRule) and rule.ratio)):
            raise InputError(
                "A control share cannot be combined with time-to-event outcomes or with a ratio. Give the control's "
                "part in the rule's ratio instead, such as blocks:ratio=2:1:1."
            )
        if isinstance(rule, Minimisation) and rule.weights and len(rule.weights) != factor_count:
            raise InputError(
                f"Minimisation has {len(rule.weights)} weights; give one for each of {factor_count} factors."
            )
        if self.burn_in and (isinstance(rule, Minimisation) or (isinstance(rule, DropTheLoser) and factor_count)):
            raise InputError(f"The rule {rule} takes no burn-in{' within strata' * bool(factor_count)}; omit it.")

    def _validate_comparisons(self) -> None:
        if self.comparisons == "global" and self.is_monitored:
            raise InputError("Looks and one-sided tests compare each arm with the control; omit comparisons='global'.")
        if self.control_share is not None and self.arm_count == 2:
            raise InputError(
                "With two arms, a fixed share for the control leaves the rule nothing to allocate. Use a fixed "
                "target instead, such as DBCD([1, 2], exponent=0)."
            )
        if self.looks:
            self.look_schedule.validate_settings()

    @property
    def is_monitored(self) -> bool:
        """Whether each arm is compared with the control at planned looks, which may be the final look only."""
        return self.looks is not None or self.sided == 1 or self.comparisons == "control"

    @property
    def direction(self) -> int:
        """1 if a higher outcome is better, and -1 if a lower one is."""
        return 1 if self.better == "higher" else -1

    @property
    def alternative(self) -> Alternative:
        """The alternative hypothesis of the tests."""
        return Alternative(self.better == "lower", self.sided == 1, self.is_monitored)

    @property
    def allocation_rule(self) -> Rule:
        """`rule`, reversed if a lower outcome is better. A target of normal outcomes receives them unchanged."""
        is_reversed = self.better == "lower" and (self.is_binary or isinstance(self.rule, Thompson))
        return ReversedRule(self.rule) if is_reversed else self.rule

    @property
    def planned_outcome_count(self) -> int:
        """The number of observed outcomes at the final look, if none is missing; or that of events."""
        events = self.events or 1
        return int(events) if events > 1 else max(round(events * self.patients), 1)

    @cached_property
    def baseline(self) -> Baseline:
        """The factors and covariates, with the way in which the analysis uses them."""
        return Baseline(self.strata, self.covariates, is_marginal=isinstance(self.rule, Minimisation))

    @property
    def is_time_to_event(self) -> bool:
        """Whether the outcomes are times to an event."""
        return self.outcome == "time-to-event"

    @property
    def parameter_name(self) -> str:
        """The summary of an arm's outcomes: `"rate"`, `"mean"` or `"median"`."""
        return "rate" if self.is_binary else "median" if self.is_time_to_event else "mean"

    @property
    def count_unit(self) -> str:
        """What the looks count: `"outcomes"` or `"events"`."""
        return "events" if self.is_time_to_event else "outcomes"

    @property
    def is_adjusted(self) -> bool:
        """Whether the analysis is a regression: with strata, covariates or time-to-event outcomes."""
        return bool(self.strata or self.covariates or self.is_time_to_event)

    @cached_property
    def look_schedule(self) -> LookSchedule:
        """The positions and boundaries of the looks; without `looks`, those of the final look alone."""
        return LookSchedule(
            self.looks or Looks(1), self.planned_outcome_count, self.count_unit, self.arm_count, self.sided, self.level
        )

    @property
    def is_binary(self) -> bool:
        """Whether the outcomes are binary."""
        return self.outcome == "binary"

    @property
    def arm_names(self) -> tuple[str, ...]:
        """The names of the arms."""
        return self.arms if isinstance(self.arms, tuple) else tuple("ABCDEFGHIJKL"[: self.arms])

    @property
    def arm_count(self) -> int:
        """The number of arms."""
        return len(self.arm_names)

    @property
    def burn_in_per_arm(self) -> int:
        """`burn_in`, with its default resolved."""
        if self.burn_in is not None:
            return self.burn_in
        if not self.rule.needs_estimates(self.is_binary):
            return 0
        patients_per_arm = self.patients // self.arm_count
        return min(max(patients_per_arm // (10 * self.baseline.stratum_count), 2), 10, patients_per_arm)

    @property
    def burn_in_length(self) -> int:
        """The number of patients in the burn-in, over all arms."""
        return self.burn_in_per_arm * self.arm_count

    def to_dict(self) -> JsonObject:
        """Return the stored form, which a trial record hashes.

        Returns
        -------
        dict
            The keys `rule`, `patients`, `arms`, `outcome` and `burn_in`, with every default resolved; and each
            keyword argument that differs from its default.
        """
        settings = {
            field.name: value.to_dict() if hasattr(value, "to_dict") else value
            for field in fields(self)
            if field.default is not MISSING and (value := getattr(self, field.name)) != field.default
        }
        return {
            "rule": encode_rule(self.rule, self.patients),
            "patients": self.patients,
            "arms": list(self.arm_names),
            "outcome": self.outcome,
            "burn_in": self.burn_in_per_arm,
            **settings,
        }

    @classmethod
    def from_dict(cls, stored: JsonObject) -> Design:
        """Read the stored form of a design, without running code from it.

        Parameters
        ----------
        stored
            The result of `to_dict`.

        Returns
        -------
        Design
            A design that gives the same assignments.
        """
        looks = Looks(**stored["looks"]) if "looks" in stored else None
        return cls(**{**stored, "rule": decode_rule(stored["rule"]), "looks": looks})

    def __str__(self) -> str:
        phrases = {
            f"{self.planned_outcome_count:,} events": self.events,
            str(self.baseline): self.baseline.variables,
            f"burn-in {self.burn_in_per_arm} per arm{' and stratum' * bool(self.strata)}": self.burn_in_length,
            f"control share {self.control_share or 0:g}": self.control_share,
            "lower is better": self.better == "lower",
            f"{'one' if self.sided == 1 else 'two'}-sided at {100 * self.level:g}%": self.is_monitored,
            "each arm against the control": self.is_monitored and self.arm_count > 2,
            str(self.looks): self.looks,
        }
        return ", ".join([str(self.rule), f"{self.patients:,} patients", *filter(phrases.get, phrases)])


def apply_level(design: Design, level: float | None) -> Design:
    """Return `design` at the significance level `level`; None keeps its own."""
    if level is None or validate_level(level) == design.level:
        return design
    if design.looks:
        raise InputError(
            f"The level is {level:g}, and the boundaries of the design's looks are for {design.level:g}. "
            "Give the level in the design only."
        )
    return replace(design, level=level)


def make_fair_coin_design(design: Design) -> Design:
    """Return the comparator of `design`: the same trial under complete randomisation, with the same analysis."""
    columns = design.baseline.stratum_columns
    strata = [factor for column, factor in enumerate(design.strata) if column in columns]
    covariates = [variable for variable in design.baseline.variables if variable not in strata]
    return replace(
        design, rule=FairCoin(), burn_in=0, control_share=None, strata=tuple(strata), covariates=tuple(covariates)
    )
