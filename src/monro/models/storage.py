"""The JSON form of a model's components.

The tags and keys of the schemas, and the order of the keys, are part of the saved-fit format and of
`Model.structure()`. A new observation model needs an entry in `COMPONENT_SCHEMAS`.
"""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from monro.compiler import Expr, decode_graph, encode_graph
from monro.errors import ModelError
from monro.models import observe
from monro.models.carried_variables import CarriedVariable, Update
from monro.models.columns import Column
from monro.models.correlation import CorrelationBlock
from monro.models.dynamics import Dynamics, State
from monro.models.error_terms import CorrelatedError, ErrorTerm
from monro.models.expression_tree import collect_expressions, rewrite_expressions
from monro.models.mixture import Mixture
from monro.models.parameters import Parameter
from monro.models.priors import GaussianPenalty, WishartPenalty
from monro.models.quantity import Quantity
from monro.models.stream_binding import StreamBinding
from monro.storage.schema import JsonObject, Schema, SchemaRegistry, map_fields

__all__ = ["COMPONENT_SCHEMAS", "collect_expressions", "decode_tree", "encode_tree", "rewrite_expressions"]

_CONTINUOUS_FIELDS = map_fields("centre", "sd", "truncated_below")
_NORMAL_FIELDS = _CONTINUOUS_FIELDS | map_fields("error", correlated_error="lowered_error")
_ERROR_FIELDS = map_fields(
    "component", "terms", "loadings", "independent_variance", "persistences", "mean", "sd", "gains", "lags"
)
_BINOMIAL_FIELDS = map_fields("p", "logit", "trials")
_EVENT_FIELDS = map_fields("hazard", "cumulative", "repeated", "interval_censored", "gap_times", "terminal")
_STATE_FIELDS = (
    map_fields("symbol", change="derivative")
    | map_fields("initial", "closed_form", "cmt", "name", "adm")
    | map_fields("lag", "bioavailability", "duration", "rate", "zero_order", "transit", "mtt", "off")
)
# These keys are stored only if they are not empty, so a model without the feature keeps its stored text.
_OPTIONAL_KEYS = frozenset({"mixture", "groups", "level", "shared", "priors", "terminal"})
_OPTIONAL_KEYS |= {"off", "interpolation", "carried", "updates", "event_conditions", "event"}
_OPTIONAL_KEYS |= {"error", "correlated_error", "lags", "stream_binding", "quantities"}
COMPONENT_SCHEMAS: SchemaRegistry[object] = SchemaRegistry(
    [
        Schema(
            Parameter,
            "Parameter",
            map_fields("name", "scale", "start", "sd", "between", "low", "high", "fixed", "groups"),
        ),
        Schema(CorrelationBlock, "Block", map_fields("names", "starts", "fixed", "level")),
        Schema(GaussianPenalty, "NormalPrior", map_fields("labels", "centres", "sds", "correlations", "bounds")),
        Schema(
            WishartPenalty,
            "InverseWishartPrior",
            map_fields("labels", "sds", "correlations", "df", "correlation_parameters"),
        ),
        Schema(Column, "Column", map_fields("name", "levels", "interpolation")),
        Schema(Mixture, "Mixture", map_fields("names", "weights", "reference_classes")),
        Schema(
            StreamBinding, "StreamBinding", map_fields("text", "problem", "header", "requirements", "freezes_variances")
        ),
        Schema(Quantity, "Quantity", map_fields("name", "formula", "origin")),
        Schema(State, "State", _STATE_FIELDS),
        Schema(Dynamics, "Dynamics", map_fields("states", "carried", "updates", "event_conditions")),
        Schema(CarriedVariable, "Carried", map_fields("symbol", "initial", "reset")),
        Schema(Update, "Update", map_fields("variable", "formula", "on", "endpoint", "event")),
        Schema(ErrorTerm, "ErrorTerm", map_fields("within", "correlation_time", "by_run")),
        Schema(CorrelatedError, "CorrelatedError", _ERROR_FIELDS),
        Schema(observe.Normal, "Normal", _NORMAL_FIELDS),
        Schema(observe.LogNormal, "LogNormal", _NORMAL_FIELDS),
        Schema(observe.Student, "Student", _CONTINUOUS_FIELDS | map_fields("df")),
        Schema(observe.Binomial, "Binomial", _BINOMIAL_FIELDS),
        Schema(observe.Bernoulli, "Bernoulli", _BINOMIAL_FIELDS),
        Schema(observe.Poisson, "Poisson", map_fields("mean")),
        Schema(observe.NegativeBinomial, "NegativeBinomial", map_fields("mean", "dispersion")),
        Schema(observe.Ordered, "Ordered", map_fields("predictor", "cutpoints", "levels")),
        Schema(observe.Event, "Event", _EVENT_FIELDS),
        Schema(observe.LogDensity, "LogDensity", map_fields("formula", "predicted")),
        Schema(observe.Prediction, "Prediction", map_fields("value")),
    ]
)


def encode_tree(tree: object, schemas: SchemaRegistry[object] = COMPONENT_SCHEMAS) -> JsonObject:
    """Return `tree` as JSON data: one table of graph nodes, and the tree with node indices for its expressions."""
    roots = collect_expressions(tree)
    graph, root_indices = encode_graph(roots)
    node_indices = dict(zip(roots, root_indices, strict=True))

    def encode_node(node: object) -> object:
        if isinstance(node, Expr):
            return {"node": node_indices[node]}
        if is_dataclass(node):
            if (schema := schemas.by_class.get(type(node))) is None:
                raise ModelError(
                    f"The class {type(node).__name__} has no storage schema, so a model cannot contain it. "
                    "For a user-defined density, use mo.observe.LogDensity."
                )
            children = schema.extract_fields(node).items()
            fields = {
                key: encode_node(child)
                for key, child in children
                if key not in _OPTIONAL_KEYS or isinstance(child, Expr) or child
            }
            return {"type": schema.tag, "fields": fields}
        return [encode_node(child) for child in node] if isinstance(node, tuple) else node

    return {"graph": graph, "tree": encode_node(tree)}


def decode_tree(stored: Mapping[str, Any], schemas: SchemaRegistry[object] = COMPONENT_SCHEMAS) -> object:
    """Invert `encode_tree`. A tag or key that is not in `schemas` raises KeyError: no other class is constructed."""
    expressions = decode_graph(stored["graph"])

    def decode_node(node: object) -> object:
        if not isinstance(node, dict):
            return tuple(map(decode_node, node)) if isinstance(node, list) else node
        if "node" in node:
            return expressions[node["node"]]
        schema = schemas.by_tag[node["type"]]
        return schema.build_instance({key: decode_node(child) for key, child in node["fields"].items()})

    return decode_node(stored["tree"])
