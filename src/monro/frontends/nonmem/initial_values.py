"""$THETA, $OMEGA and $SIGMA: initial values, bounds and the structure of the covariance matrices."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from monro.data.columns import FloatArray
from monro.formatting import format_quoted
from monro.frontends.nonmem.limits import MAX_MATRIX_SIZE, MAX_THETA_COUNT
from monro.frontends.nonmem.options import NUMBER_PATTERN, OptionNames, Token, parse_number, split_tokens
from monro.frontends.nonmem.records import Line, Record

_INFINITE_BOUND = 1e6  # NONMEM's representation of no bound.
_DEFAULT_VARIANCE = 0.1  # For a variance without an initial value.
# NONMEM repairs a block that rounding has made indefinite. This is the largest repair, on the scale of correlations.
_MAX_DIAGONAL_SHIFT = 0.01
_TOKEN = re.compile(rf"[A-Z]\w*\s*=|X\s*\d+\b|[+-]?INF(?:INITY|TY)?\b|{NUMBER_PATTERN}|[A-Z]\w*|\S", re.IGNORECASE)
_THETA_OPTIONS = OptionNames("FIXED UNINT NAMES ABORT NOABORT NOABORTFIRST NUMBERPOINTS|NUMBERPTS|NUMPOINTS|NUMPTS")
_MATRIX_OPTIONS = OptionNames(
    "FIXED UNINT BLOCK DIAGONAL SAME VALUES NAMES VARIANCE STANDARD|SD COVARIANCE CORRELATION|CORRELATON CHOLESKY"
)


@dataclass(frozen=True)
class Theta:
    """An element of THETA. `label` is its symbolic subscript, or ""."""

    initial: float
    low: float
    high: float
    is_fixed: bool
    label: str
    line: Line


@dataclass(frozen=True, eq=False)
class Block:
    """A diagonal block of OMEGA or SIGMA, in variances and covariances. `labels` and `lines` are those of its rows."""

    initial: FloatArray
    is_fixed: bool
    is_same: bool  # Its parameters are those of the previous block.
    labels: tuple[str, ...]
    lines: tuple[Line, ...]

    @property
    def size(self) -> int:
        return len(self.initial)


class _Item(NamedTuple):
    """A number or a parenthesised list, with the options that follow it; or an option with its arguments."""

    option: str
    values: list[float | None]  # None between two commas.
    words: list[str]
    label: str
    line: Line


def _parse_value(text: str) -> float | None:
    return math.copysign(math.inf, -text.startswith("-")) if re.match(r"[+-]?INF", text) else parse_number(text)


def _iterate_items(record: Record, names: OptionNames) -> Iterator[_Item]:
    tokens = [Token(re.sub(r"\s", "", text).upper(), line) for text, line in split_tokens([record], _TOKEN)][::-1]
    label = ""
    while tokens:
        text, line = tokens.pop()
        option = names.find_name(text.rstrip("="))
        if text.endswith("=") and len(text) > 1 and option != "NUMBERPOINTS":
            label = text[:-1]
        elif option:
            takes_arguments = option in ("BLOCK", "DIAGONAL", "SAME", "VALUES", "NAMES")
            has_arguments = takes_arguments and bool(tokens) and tokens[-1].text == "("
            values, words = _read_group(tokens[-1].line, tokens) if has_arguments else ([], [])
            if tokens and (option == "NUMBERPOINTS" or (text.endswith("=") and option)):
                tokens.pop()
            yield _Item(option, values, words, "", line)
        elif text == "(":
            tokens.append(Token(text, line))
            values, words = _read_group(line, tokens)
            for word in words:
                if not names.find_name(word):
                    raise line.build_error(f"${record.name} has {format_quoted(word)} where a number is expected.")
            is_repeated = bool(tokens) and re.fullmatch(r"X\d{1,6}", tokens[-1].text)
            count = min(int(tokens.pop().text[1:]), MAX_MATRIX_SIZE**2) if is_repeated else 1
            yield from [_Item("", values, list(map(names.find_name, words)), label, line)] * count
            label = ""
        elif (value := _parse_value(text)) is not None:
            yield _Item("", [value], [], label, line)
            label = ""
        elif text != ",":
            raise line.build_error(
                f"${record.name} has {format_quoted(text)} where a number or an option is expected. "
                "A comment starts with a semicolon."
            )


def _read_group(line: Line, tokens: list[Token]) -> tuple[list[float | None], list[str]]:
    """Remove a parenthesised list from the end of `tokens`, and return its numbers and its words."""
    values: list[float | None] = []
    words: list[str] = []
    previous = tokens.pop().text
    while tokens and (text := tokens.pop().text) != "(":
        if text == ")":
            return values, words
        if (value := _parse_value(text)) is not None or (text == "," and previous in ",("):
            values.append(value)
        elif text != ",":
            words.append(text)
        previous = text
    raise line.build_error("A parenthesis is not closed. Add the missing one.")


def parse_thetas(records: Sequence[Record]) -> list[Theta]:
    thetas: list[Theta] = []
    for record in records:
        labels: list[str] = []
        first_index, is_next_fixed = len(thetas), False
        for item in _iterate_items(record, _THETA_OPTIONS):
            if item.option == "NAMES":
                labels = item.words
            elif item.option == "FIXED" and len(thetas) > first_index:
                thetas[-1] = replace(thetas[-1], is_fixed=True)
            elif item.option == "FIXED":
                is_next_fixed = True
            elif not item.option:
                theta = _build_theta(item, item.label or (labels.pop(0) if labels else ""))
                thetas.append(replace(theta, is_fixed=theta.is_fixed or is_next_fixed))
                is_next_fixed = False
            if len(thetas) > MAX_THETA_COUNT:
                raise item.line.build_error(f"The limit is {MAX_THETA_COUNT:,} THETAs. Remove some.")
    return [_validate_theta(theta) for theta in thetas]


def _build_theta(item: _Item, label: str) -> Theta:
    if not 1 <= len(item.values) <= 3:
        raise item.line.build_error(f"A THETA has {len(item.values)} numbers. Write (LOW, INITIAL, HIGH), or fewer.")
    low, initial, high = [*[None] * (len(item.values) == 1), *item.values, None][:3]
    low = -math.inf if low is None or low == -_INFINITE_BOUND else low
    high = math.inf if high is None or high == _INFINITE_BOUND else high
    initial = (low + high) / 2 if initial is None else initial
    return Theta(initial, low, high, "FIXED" in item.words or low == initial == high, label, item.line)


def _validate_theta(theta: Theta) -> Theta:
    if theta.is_fixed and not theta.low < theta.initial < theta.high:
        theta = replace(theta, low=-math.inf, high=math.inf)
    # An estimate that is copied from a listing may have been rounded to its bound.
    if not (math.isfinite(theta.initial) and theta.low <= theta.initial <= theta.high):
        raise theta.line.build_error(
            f"The initial value {theta.initial:g} of a THETA must be finite, and between its bounds "
            f"{theta.low:g} and {theta.high:g}. Move it, or add FIX."
        )
    return theta


def parse_blocks(records: Sequence[Record]) -> list[Block]:
    """Return the blocks of the matrix that `records` define. A diagonal record has one for each element."""
    blocks: list[Block] = []
    size = 0
    for record in records:
        items = list(itertools.islice(_iterate_items(record, _MATRIX_OPTIONS), MAX_MATRIX_SIZE**2))
        options = {item.option: item for item in items}
        if sum(len(item.values) for item in items) >= MAX_MATRIX_SIZE**2:
            raise record.line.build_error(f"${record.name} has too many values. Its size is at most {MAX_MATRIX_SIZE}.")
        if "SAME" in options:
            if not blocks or "" in options or _get_size(options.get("BLOCK"), blocks[-1].size) != blocks[-1].size:
                raise record.line.build_error("SAME needs a preceding block of the same size, and takes no values.")
            labels, lines = ("",) * blocks[-1].size, (record.line,) * blocks[-1].size
            added = [replace(blocks[-1], is_same=True, labels=labels, lines=lines)] * _get_size(options["SAME"], 1)
        else:
            added = [_parse_full_block(record, items)] if "BLOCK" in options else _parse_diagonal(record, items)
        blocks += added
        if (size := size + sum(block.size for block in added)) > MAX_MATRIX_SIZE:
            raise record.line.build_error(f"The limit on the size of ${record.name} is {MAX_MATRIX_SIZE}. Reduce it.")
    return blocks


def _get_size(item: _Item | None, default: int) -> int:
    if item is None or not item.values:
        return default
    if (size := item.values[0]) not in range(1, MAX_MATRIX_SIZE + 1) or size is None:
        raise item.line.build_error(f"{item.option}(n) needs an integer from 1 to {MAX_MATRIX_SIZE}.")
    return int(size)


def _list_values(item: _Item) -> list[float]:
    if not all(value is not None and abs(value) < 1e100 for value in item.values):
        raise item.line.build_error("A variance or covariance is missing or too large. Give a number.")
    return [value for value in item.values if value is not None]


def build_default_block(line: Line) -> Block:
    return Block(np.array([[_DEFAULT_VARIANCE]]), False, False, ("",), (line,))


def _parse_diagonal(record: Record, items: Sequence[_Item]) -> list[Block]:
    entries: list[tuple[float, set[str], _Item]] = []
    leading_options: set[str] = set()
    for item in items:
        if item.option:
            (entries[-1][1] if entries else leading_options).add(item.option)
        else:
            entries += [(value, {*item.words, *leading_options}, item) for value in _list_values(item)]
    size = _get_size(next((item for item in items if item.option == "DIAGONAL"), None), len(entries))
    if entries and size != len(entries):
        raise record.line.build_error(f"DIAGONAL({size}) has {len(entries)} values. Make them agree.")
    blocks = []
    for value, words, item in entries:
        variance = np.array([[value * abs(value) if words & {"STANDARD", "CHOLESKY"} else value]])
        blocks.append(_validate_block(Block(variance, "FIXED" in words, False, (item.label,), (item.line,))))
    return blocks or [build_default_block(record.line)] * size


def _parse_full_block(record: Record, items: Sequence[_Item]) -> Block:
    options = {item.option: item for item in items}
    words = {*options, *(word for item in items if not item.option for word in item.words)}
    entries = [(value, item) for item in items if not item.option for value in _list_values(item)]
    size = _get_size(options["BLOCK"], max(math.isqrt(2 * len(entries)), 1))
    rows, columns = np.tril_indices(size)
    if not entries:
        values = _list_values(options["VALUES"]) if "VALUES" in options else [_DEFAULT_VARIANCE, _DEFAULT_VARIANCE / 10]
        if len(values) != 2:
            raise record.line.build_error("VALUES needs two numbers, as in VALUES(0.1, 0.01).")
        entries = [(values[int(row != column)], options["BLOCK"]) for row, column in zip(rows, columns, strict=True)]
    if len(entries) != len(rows):
        raise record.line.build_error(
            f"BLOCK({size}) needs the {len(rows)} values of its lower triangle, and has {len(entries)}."
        )
    lower = np.zeros((size, size))
    lower[rows, columns] = [value for value, _ in entries]
    variances = np.diag(lower) * (np.abs(np.diag(lower)) if "STANDARD" in words else 1)
    covariances = np.tril(lower, -1)
    if "CORRELATION" in words:
        covariances *= np.outer(np.sqrt(np.abs(variances)), np.sqrt(np.abs(variances)))
    matrix = lower @ lower.T if "CHOLESKY" in words else covariances + covariances.T + np.diag(variances)
    labels = [max(entries[index][1].label for index in np.flatnonzero(rows == row)) for row in range(size)]
    if "NAMES" in options:
        labels = [*options["NAMES"].words, *labels][:size]
    lines = tuple(entries[index][1].line for index in np.flatnonzero(rows == columns))
    return _validate_block(Block(matrix, "FIXED" in words, False, tuple(labels), lines))


def _validate_block(block: Block) -> Block:
    variances = np.diag(block.initial)
    if block.is_fixed and not block.initial.any():
        return block
    if (variances <= 0).any():
        line = block.lines[int(variances.argmin())]
        raise line.build_error(f"A variance is {variances.min():g}. It must be positive, or 0 with FIX.")
    shift = -np.linalg.eigvalsh(np.clip(convert_to_correlations(block.initial), -2, 2))[0]
    if shift > _MAX_DIAGONAL_SHIFT:
        raise block.lines[0].build_error("The block is not positive definite. Reduce its covariances.")
    return block if shift < 0 else replace(block, initial=block.initial + np.diag(variances) * (1.1 * shift + 1e-6))


def convert_to_correlations(covariance: FloatArray) -> FloatArray:
    """Return the correlation matrix, with zeros for a variance of 0."""
    sds = np.sqrt(np.diag(covariance))
    scales = np.where(sds > 0, sds, np.inf)
    correlations: FloatArray = covariance / scales / scales[:, None]
    return correlations


def assemble_matrix(blocks: Sequence[Block]) -> FloatArray:
    matrix = np.zeros((sum(block.size for block in blocks),) * 2)
    for block, indices in iterate_block_indices(blocks):
        matrix[np.ix_(indices, indices)] = block.initial
    return matrix


def iterate_block_indices(blocks: Sequence[Block]) -> Iterator[tuple[Block, range]]:
    """Yield each block with the indices of its rows in the whole matrix."""
    start = 0
    for block in blocks:
        yield block, range(start, start := start + block.size)
