"""Labels of population parameters and random effects, and the index that is keyed by them."""

import math

import pytest

import monro as mo
from monro.models import EffectId, ParameterId
from monro.models.parameter_id import split_labels


@mo.model(correlated={("v", "cl"): 0.3})
def oral(
    cl=mo.LogNormal(2, sd=0.4, between={"OCC": 0.2}),
    v=mo.LogNormal(10, fixed_sd=True),
    f=mo.Fraction(3, low=1, high=5, fixed=True),
):
    return mo.observe.Normal(mo.pk(cl=cl, v=v, bioavailability=f), sd=1)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("cl", ParameterId("typical", ("cl",))),
        ("sd", ParameterId("typical", ("sd",))),
        ("sd(cl)", ParameterId("sd", ("cl",))),
        ("sd(cl|OCC)", ParameterId("sd", ("cl",), "OCC")),
        ("sd(cl|VISIT(a|b))", ParameterId("sd", ("cl",), "VISIT(a|b)")),
        ("corr(v,cl)", ParameterId("correlation", ("v", "cl"))),
    ],
)
def test_parameter_label_round_trips(label, expected):
    assert (ParameterId.parse_label(label), expected.label) == (expected, label)


@pytest.mark.parametrize(
    ("label", "expected", "sd_label"),
    [("cl", EffectId("cl"), "sd(cl)"), ("cl|OCC[12]", EffectId("cl", "OCC", 12), "sd(cl|OCC)")],
)
def test_effect_label_round_trips(label, expected, sd_label):
    assert (EffectId.parse_label(label), expected.label, expected.sd_id.label) == (expected, label, sd_label)


def test_sorted_names_make_correlation_order_irrelevant():
    assert ParameterId.parse_label("corr(v,cl)").sort_names() == ParameterId.parse_label("corr(cl,v)")


def test_split_labels_keeps_a_correlation_intact():
    assert split_labels("cl, corr(cl,v),,sd(v)") == ["cl", "corr(cl,v)", "sd(v)"]


def test_index_lists_typical_values_then_sds_then_correlations():
    index = oral.parameter_index
    expected = {"cl": 2, "v": 10, "f": 3, "sd(cl)": 0.4, "sd(cl|OCC)": 0.2, "sd(v)": 0.5, "corr(v,cl)": 0.3}
    assert list(index.starts.items()) == list(expected.items())
    assert list(index.ids) == list(expected)
    assert index.fixed == {"f", "sd(v)"}


@pytest.mark.parametrize(("text", "expected"), [(" sd( cl | OCC )", "sd(cl|OCC)"), ("corr(cl, v)", "corr(v,cl)")])
def test_find_id_ignores_whitespace_and_correlation_order(text, expected):
    assert oral.parameter_index.find_id(text).label == expected


@pytest.mark.parametrize("text", ["", "CL", "sd(f)", "sd(v|OCC)", "sd(cl", "corr(cl)", "corr(cl,v,f)"])
def test_find_id_returns_none_for_an_unknown_label(text):
    assert oral.parameter_index.find_id(text) is None


@pytest.mark.parametrize(
    ("label", "bounds", "normal_start"),
    [
        ("f", (1, 5), 0),
        ("sd(cl|OCC)", (0, math.inf), math.log(0.2)),
        ("corr(v,cl)", (-1, 1), 2 * math.atanh(0.3)),
    ],
)
def test_transform_maps_the_bounds_to_the_real_line(label, bounds, normal_start):
    transform = oral.parameter_index.get_transform(label)
    assert (transform.low, transform.high) == bounds
    assert transform.convert_to_normal(transform.start) == pytest.approx(normal_start)
    assert transform.convert_to_natural(normal_start) == pytest.approx(oral.starts[label])


def test_every_kind_of_parameter_can_be_fixed():
    values = {"cl": 3, "sd(cl)": 0.1, "sd(cl|OCC)": 0.6, "corr(v,cl)": -0.5}
    model = oral.fixing(values)
    assert (model.starts, model.free) == (oral.starts | values, ["v"])


def test_mutating_starts_does_not_change_the_model():
    oral.starts["cl"] = 99
    assert oral.starts["cl"] == 2
