"""A model as frozen data: parameters, states and observation models over one expression graph."""

from monro.models import observe
from monro.models.builder import ModelBuilder
from monro.models.correlation import CorrelationBlock
from monro.models.model import Model
from monro.models.observation_model import ObservationModel
from monro.models.parameter_id import EffectId, ParameterId
from monro.models.parameter_index import ParameterIndex

__all__ = [
    "CorrelationBlock",
    "EffectId",
    "Model",
    "ModelBuilder",
    "ObservationModel",
    "ParameterId",
    "ParameterIndex",
    "observe",
]
