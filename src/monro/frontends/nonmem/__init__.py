"""The NONMEM front end: from a control stream to a `Model`, a `Dataset` and a description of its requests.

`records`, `syntax`, `options` and `specification` parse. `program` executes the code symbolically, `data_flow` finds
what matters on the data, and `lowering` declares the result through a `ModelBuilder`. Nothing in a stream is executed.
"""

from monro.frontends.nonmem.interpreter import Draw
from monro.frontends.nonmem.outputs import OutputModel
from monro.frontends.nonmem.parameter_map import ParameterMap, ParameterValues
from monro.frontends.nonmem.requests import CovarianceRequest, EstimationStep, SimulationRequest, TableRequest
from monro.frontends.nonmem.stream import ControlStream, StreamProblem, parse_control_stream, read_control_stream

__all__ = [
    "ControlStream",
    "CovarianceRequest",
    "Draw",
    "EstimationStep",
    "OutputModel",
    "ParameterMap",
    "ParameterValues",
    "SimulationRequest",
    "StreamProblem",
    "TableRequest",
    "parse_control_stream",
    "read_control_stream",
]
