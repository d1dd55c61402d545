"""`frozen_dataclass` behaves as the standard library's frozen dataclass does."""

import copy
import dataclasses
import math
import pickle
from dataclasses import KW_ONLY, FrozenInstanceError, dataclass, field
from functools import cached_property

import pytest

from monro.compiler import Tangents
from monro.frozen import frozen_dataclass


def define_class(decorator):
    @decorator
    class Sample:
        time: float
        value: float = 2.0
        flags: tuple = field(default_factory=tuple)
        note: str = field(default="", compare=False, repr=False)

        def __post_init__(self):
            object.__setattr__(self, "value", float(self.value))

        @cached_property
        def area(self):
            return self.time * self.value

    return Sample


CLASSES = define_class(frozen_dataclass), define_class(dataclass(frozen=True))
CALLS = [((1,), {}), ((1, 2), {}), ((1, 3), {"note": "a"}), ((), {"value": 3, "time": 1}), ((math.nan, 2, (1,)), {})]


def test_valid_calls_give_the_standard_fields_text_equality_and_hashes():
    results = []
    for cls in CLASSES:
        samples = [cls(*arguments, **keywords) for arguments, keywords in CALLS]
        samples.append(dataclasses.replace(samples[0], flags=(4,)))
        results.append(
            [(dataclasses.astuple(x), repr(x), hash(x), x == 1, [x == y for y in samples]) for x in samples],
        )
        assert samples[2].area == 3
    assert results[0] == results[1]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((), {}),
        ((1, 2, (), "", 5), {}),
        ((1,), {"time": 1}),
        ((1,), {"unknown": 1}),
        ((), {"unknown": 1}),
        ((), {"unknown": 1, "value": 1, "flags": (), "note": ""}),
    ],
)
def test_missing_repeated_and_unknown_arguments_are_rejected(cls, arguments, keywords):
    with pytest.raises(TypeError):
        cls(*arguments, **keywords)


def test_instance_cannot_change_but_can_be_copied():
    tangents = Tangents(2)
    for change in (lambda: setattr(tangents, "count", 3), lambda: delattr(tangents, "count")):
        with pytest.raises(FrozenInstanceError):
            change()
    assert pickle.loads(pickle.dumps(tangents)) == copy.deepcopy(tangents) == Tangents(2) != Tangents(3)


def test_instances_without_eq_compare_by_identity():
    cls = define_class(frozen_dataclass(eq=False))
    assert len({cls(1), cls(1)}) == 2


def test_keyword_only_field_is_rejected():
    with pytest.raises(TypeError, match="kw_only"):

        @frozen_dataclass
        class Options:
            _: KW_ONLY
            seed: int
