"""Rules for outcomes where lower is better."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from monro.allocation.arm_statistics import ExprRow, PatientResponse
from monro.allocation.rules import DesignParameters, Rule, RuleContext
from monro.compiler import Expr


def _reverse_context(context: RuleContext) -> RuleContext:
    statistics = context.statistics
    if statistics.is_binary:
        return replace(context, statistics=replace(statistics, success_counts=statistics.failure_counts))
    return replace(context, statistics=replace(statistics, means=[-mean for mean in statistics.means]))


@dataclass(frozen=True)
class ReversedRule(Rule):
    """`rule`, applied to one minus a binary outcome or to the negative of a normal one."""

    rule: Rule

    @property
    def is_path_independent(self) -> bool:
        return self.rule.is_path_independent

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        return self.rule.build_initial_state(design)

    def build_lookup_table(self, design: DesignParameters) -> NDArray[np.float64]:
        return self.rule.build_lookup_table(design)

    def update_before_assignment(self, context: RuleContext, uniform_draw: Expr) -> ExprRow:
        return self.rule.update_before_assignment(_reverse_context(context), uniform_draw)

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        return self.rule.compute_probabilities(_reverse_context(context))

    def compute_nominal_probabilities(self, context: RuleContext) -> ExprRow:
        return self.rule.compute_nominal_probabilities(_reverse_context(context))

    def update_after_assignment(self, context: RuleContext, arm_indicators: ExprRow) -> ExprRow:
        return self.rule.update_after_assignment(_reverse_context(context), arm_indicators)

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        outcome = 1 - response.outcome if context.statistics.is_binary else -response.outcome
        return self.rule.update_after_response(_reverse_context(context), replace(response, outcome=outcome))
