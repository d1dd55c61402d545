"""`ModelBuilder` constructs and validates a model without a Python model function."""

from dataclasses import replace

import pytest

import monro as mo
from monro.frontends import loading
from monro.models import ModelBuilder
from monro.models.columns import TIME


@pytest.fixture
def builder():
    return ModelBuilder("example")


def test_builder_and_decorator_give_the_same_model(builder):
    @mo.model(correlated={("cl", "v"): 0.2})
    def example(WT, AGE, SEX=mo.Categorical("F", "M"), cl=mo.LogNormal(1), v=mo.LogNormal(9)):
        return {1.0: mo.observe.Normal(mo.pk(cl=cl * WT, v=v + SEX.effect(2)), sd=1)}

    weight, _ = builder.add_covariate("WT"), builder.add_covariate("AGE")
    sex = builder.add_categorical_covariate("SEX", ["F", "M"])
    cl, v = builder.add_parameter("cl", mo.LogNormal(1)), builder.add_parameter("v", mo.LogNormal(9))
    with builder.record_states():
        concentration = mo.pk(cl=cl * weight, v=v + sex.effect(2))
    model = builder.build_model({"1": mo.observe.Normal(concentration, sd=1)}, correlated={("cl", "v"): 0.2})
    assert model.to_dict() == replace(example, source="").to_dict()
    assert [column.name for column in model.columns] == ["WT", "SEX"]


def test_states_accumulate_over_several_recording_blocks(builder):
    with builder.record_states():
        amount = mo.state(initial=4)
    with pytest.raises(mo.ModelError, match="can only be declared inside"):
        mo.state()
    with pytest.raises(mo.ModelError, match="state 1 has no equation"):
        builder.build_model(amount)
    with builder.record_states():
        mo.ode({amount: 1})
    assert mo.predict(builder.build_model(amount), {"ID": [1, 1], "TIME": [0, 2]}).PRED.tolist() == pytest.approx(
        [4, 6]
    )


@pytest.mark.parametrize(("name", "message"), [("WT", "declared twice"), ("THETA(1)", "valid identifier")])
def test_invalid_names_are_rejected(builder, name, message):
    builder.add_covariate("WT")
    with pytest.raises(mo.ModelError, match=message):
        builder.add_parameter(name, mo.Real(1))


def test_only_a_constant_may_be_unused(builder):
    builder.add_parameter("constant", mo.Real(1, fixed=True))
    assert builder.build_model(TIME).starts == {"constant": 1}
    builder.add_parameter("slope", mo.Real(1))
    builder.add_parameter("eta", mo.Normal(0, fixed=True))
    with pytest.raises(mo.ModelError, match="never uses the parameter slope, eta"):
        builder.build_model(TIME)


@pytest.mark.parametrize("observations", [None, {}, [TIME]])
def test_missing_observations_are_rejected(builder, observations):
    with pytest.raises(mo.ModelError, match="must return an observation model"):
        builder.build_model(observations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correlated": ["ab"]}, "blocks of two or more names"),
        ({"correlated": [("a", "c")]}, "'c' cannot be correlated"),
        ({"correlated": [("a", "b", "a")]}, "two or more names"),
        ({"correlated": {("a", "b"): 1.5}}, r"corr\(a,b\)=1.5"),
        ({"start_time": "first dose"}, "a number or 'first row'"),
    ],
)
def test_invalid_options_are_rejected(builder, options, message):
    declarations = {"a": mo.Normal(1), "b": mo.Normal(1), "c": mo.Real(1)}
    total = sum(builder.add_parameter(name, declaration) for name, declaration in declarations.items())
    with pytest.raises(mo.ModelError, match=message):
        builder.build_model(total, **options)


@pytest.mark.parametrize(
    ("has_event", "start_time", "expected"),
    [(False, None, None), (True, None, 0), (True, "first row", None), (True, 3, 3)],
)
def test_an_event_makes_zero_the_default_start_time(builder, has_event, start_time, expected):
    observations = {"marker": TIME} | ({"death": mo.observe.Event(cumulative=TIME)} if has_event else {})
    model = builder.build_model(observations, start_time=start_time)
    assert (model.start_time, list(model.event_models)) == (expected, [1] if has_event else [])


def test_load_model_selects_the_format_by_suffix(tmp_path, monkeypatch):
    class ConstantFormat:
        suffixes, description = (".const",), "a .const file"

        def read_model(self, path, name):
            return ModelBuilder(name or "unnamed").build_model(1.0)

    monkeypatch.setattr(loading, "MODEL_FORMATS", (*loading.MODEL_FORMATS, ConstantFormat()))
    path = tmp_path / "model.const"
    with pytest.raises(mo.ModelError, match=r"no model file.*@mo.model or a NONMEM .* or a \.const file"):
        mo.load_model(path)
    path.touch()
    assert [mo.load_model(source).name for source in (path, f"{path}:second")] == ["unnamed", "second"]
