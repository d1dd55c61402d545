"""Traversal of trees of tuples and frozen dataclasses whose leaves include expressions."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar, cast

from monro.compiler import Expr

Tree = TypeVar("Tree")


def collect_expressions(tree: object) -> list[Expr]:
    """Return the expressions in `tree`, depth first in field order, with duplicates."""
    if isinstance(tree, Expr):
        return [tree]
    if is_dataclass(tree):
        tree = tuple(getattr(tree, field.name) for field in fields(tree))
    children = tree if isinstance(tree, tuple) else ()
    return [expression for child in children for expression in collect_expressions(child)]


def rewrite_expressions(tree: Tree, rewrite: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Tree:
    """Return a copy of `tree` with its expressions replaced. `rewrite` maps all of them in one call."""
    originals = collect_expressions(tree)
    replacements = dict(zip(originals, rewrite(originals), strict=True))

    def copy_node(node: object) -> object:
        if isinstance(node, Expr):
            return replacements[node]
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{field.name: copy_node(getattr(node, field.name)) for field in fields(node)})
        return tuple(map(copy_node, node)) if isinstance(node, tuple) else node

    return cast(Tree, copy_node(tree))  # `copy_node` preserves the type of every node.
