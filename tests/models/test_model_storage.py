"""Schemas keep the stored form of a model independent of its class and attribute names."""

import hashlib
import json
import zipfile
from dataclasses import dataclass, fields, replace

import pytest

import monro as mo
from monro.models.storage import COMPONENT_SCHEMAS
from monro.storage.schema import Schema, map_fields


@dataclass(frozen=True)
class Interval:
    lower_bound: float
    upper_bound: float
    unit: str


def convert_width_to_high(stored):
    return {"low": stored["low"], "high": stored["low"] + stored["width"]}


INTERVAL_SCHEMA = Schema(
    Interval,
    "interval",
    map_fields("unit", low="lower_bound", high="upper_bound"),
    version=3,
    migrations={1: convert_width_to_high, 2: lambda stored: stored | {"unit": "h"}},
)


@pytest.fixture
def stored_model(project_root):
    """The JSON data of a model with every kind of component, as format version 1 wrote it."""
    with zipfile.ZipFile(project_root / "tests/population/stored/version-1.fit") as archive:
        return json.loads(archive.read("header.json"))["content"]["model"]


def test_schema_stores_attributes_under_their_keys_in_order():
    stored = INTERVAL_SCHEMA.extract_fields(Interval(1, 3, "d"))
    assert list(stored.items()) == [("unit", "d"), ("low", 1), ("high", 3)]
    assert INTERVAL_SCHEMA.build_instance(stored) == Interval(1, 3, "d")


@pytest.mark.parametrize(
    ("version", "stored"),
    [(1, {"low": 1, "width": 2}), (2, {"low": 1, "high": 3}), (3, {"low": 1, "high": 3, "unit": "h"})],
)
def test_schema_applies_the_migrations_after_the_stored_version(version, stored):
    assert INTERVAL_SCHEMA.build_instance(stored, version) == Interval(1, 3, "h")


def test_schema_rejects_an_attribute_name_as_a_key():
    with pytest.raises(KeyError, match="lower_bound"):
        INTERVAL_SCHEMA.build_instance({"lower_bound": 1, "high": 3, "unit": "h"})


@pytest.mark.parametrize("tag", COMPONENT_SCHEMAS.by_tag)
def test_component_schema_covers_every_field(tag):
    schema = COMPONENT_SCHEMAS.by_tag[tag]
    assert set(schema.fields.values()) == {field.name for field in fields(schema.cls)}


def test_every_observation_model_has_a_schema():
    classes = {getattr(mo.observe, name) for name in mo.observe.__all__} - {mo.observe.ObservationModel}
    assert classes <= set(COMPONENT_SCHEMAS.by_class)


def test_stored_model_encodes_to_identical_text(stored_model):
    assert json.dumps(mo.Model.from_dict(stored_model).to_dict()) == json.dumps(stored_model)


def test_structure_text_is_stable(stored_model):
    """The keys of unfinished jobs are hashes of this text."""
    structure = mo.Model.from_dict(stored_model).structure()
    assert hashlib.sha256(structure.encode()).hexdigest()[:16] == "44363ca4cc2ffb22"


def test_an_unregistered_tag_is_not_constructed(stored_model):
    stored_model["tree"]["type"] = "Interval"
    with pytest.raises(KeyError, match="Interval"):
        mo.Model.from_dict(stored_model)


def test_a_class_without_a_schema_is_reported(stored_model):
    class CustomNormal(mo.observe.Normal):
        pass

    model = replace(mo.Model.from_dict(stored_model), observations=((None, CustomNormal(0, 1)),))
    with pytest.raises(mo.ModelError, match="CustomNormal has no storage schema"):
        model.to_dict()
