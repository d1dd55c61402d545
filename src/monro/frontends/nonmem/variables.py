"""The user's variables during one record, with NM-TRAN's rule for those that an IF may leave unassigned.

Such a variable keeps its value from the previous record. But if the IF gives it a random value, and the code has not
read it yet, it becomes 0.
"""

from __future__ import annotations

from collections.abc import Mapping

from monro.compiler import Expr, make_constant, where
from monro.frontends.nonmem.symbols import make_leaf


class Variables:
    """`values` has each variable that may have been assigned. Where it was not, its leaf is "unassigned"."""

    def __init__(self) -> None:
        self.values: dict[str, Expr] = {}
        self.random_names: set[str] = set()
        self.recursive_names: set[str] = set()  # Their previous value may have been read.
        self._zeroed_names: set[str] = set()
        # A value with an "unassigned" leaf -> its forms with 0 and with the previous value in place of that leaf.
        self._incomplete_values: dict[Expr, tuple[Expr, Expr]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def assign_value(self, name: str, value: Expr, is_random: bool = False) -> None:
        self.values[name] = value
        if is_random:
            self.random_names.add(name)

    def read_value(self, name: str) -> Expr:
        value = self.get_value(name)
        if (name not in self.values or self.values[name] in self._incomplete_values) and name not in self._zeroed_names:
            self.recursive_names.add(name)
        return value

    def get_value(self, name: str) -> Expr:
        """As `read_value`, but not on behalf of the code."""
        if name not in self.values:
            return make_leaf("previous", name)
        if (value := self.values[name]) not in self._incomplete_values:
            return value
        return self._incomplete_values[value][name not in self._zeroed_names]

    def merge_branches(self, condition: Expr, if_true: Mapping[str, Expr], if_false: Mapping[str, Expr]) -> None:
        """Set `values` to the selection between the values at the ends of two branches."""
        self.values = dict(if_false)
        for name in {**if_true, **if_false}:
            if if_true.get(name) is not if_false.get(name):
                unassigned = make_leaf("unassigned", name)
                self._incomplete_values[unassigned] = make_constant(0), make_leaf("previous", name)
                first, second = if_true.get(name, unassigned), if_false.get(name, unassigned)
                if second.op == "where" and second.args[0] is ~condition:
                    second = second.args[1]
                self.values[name] = where(condition, first, second)
                if first in self._incomplete_values or second in self._incomplete_values:
                    (a, b), (c, d) = (self._incomplete_values.get(x, (x, x)) for x in (first, second))
                    self._incomplete_values[self.values[name]] = where(condition, a, c), where(condition, b, d)

    def end_outermost_block(self) -> None:
        self._zeroed_names |= {
            name
            for name in self.random_names - self.recursive_names
            if self.values.get(name) in self._incomplete_values
        }
