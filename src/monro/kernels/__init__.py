"""Compiles a model and a data set to one kernel that computes a subject's likelihood and predictions.

`EventTable` validates the data against the model and lists each subject's events. `compile_subject_kernel` generates
the loop over those events. Each SIMD lane evaluates a different parameter vector for the same subject.
"""

from monro.compiler import Tangents
from monro.kernels.event_loop.interface import RECORD_DENSITIES, SUBJECT_KERNEL_SIGNATURE
from monro.kernels.event_loop.runner import DEFAULT_TOLERANCE, KernelOutput, SubjectKernel, compile_subject_kernel
from monro.kernels.event_table import EventTable
from monro.kernels.matching import match_endpoints

__all__ = [
    "DEFAULT_TOLERANCE",
    "RECORD_DENSITIES",
    "SUBJECT_KERNEL_SIGNATURE",
    "EventTable",
    "KernelOutput",
    "SubjectKernel",
    "Tangents",
    "compile_subject_kernel",
    "match_endpoints",
]
