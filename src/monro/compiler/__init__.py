"""Expression graphs, their derivatives, and SIMD machine code. This package contains no statistics.

Formulas are `Expr` nodes. A kernel is built by Python code that combines them with statements:

>>> import numpy as np
>>> module = ModuleBuilder(lane_count=4)
>>> f = module.add_function("decay", rates=FLOATS, times=FLOATS, count=int, out=FLOATS)
>>> rate, total = f.buffers["rates"].lanes[0], f.create_variable(0.0)
>>> with f.emit_for(f.scalars["count"]) as i:
...     time = f.buffers["times"][i]
...     with f.emit_if(time >= 0):
...         total.add(exp(-rate * time))
>>> f.buffers["out"].lanes[0] = total.get()
>>> out = np.zeros(4)
>>> module.compile_kernels()["decay"](rates=np.log([1.0, 2, 4, 8]), times=np.array([-1.0, 0, 1]), count=3, out=out)
>>> out.round(3).tolist()
[2.0, 1.5, 1.25, 1.125]

An expression's kind is "float", "int" (64 bits) or "bool". A value that is shared by all SIMD lanes stays scalar until
it is combined with a per-lane value. Python numbers take the kind of the other operand, and are floats otherwise;
`convert_to_expr` changes the kind. On integers `>>` is a logical shift, and `//` and `%` require non-negative operands.
Expressions are pure and emitted lazily. A read of a variable or buffer is emitted immediately, and its result is valid
until the end of the enclosing block.
"""

from monro.compiler.codegen.adjoints import AdjointProgram
from monro.compiler.codegen.function import FunctionBuilder
from monro.compiler.codegen.memory import Buffer, Variable
from monro.compiler.codegen.module import LANE_COUNT, CompiledModule, ModuleBuilder
from monro.compiler.codegen.reuse import compile_static_module
from monro.compiler.codegen.tangents import NO_TANGENTS, DualBuffer, Tangents
from monro.compiler.graph.affine import AffineForm, combine_affine_forms, find_affine_form
from monro.compiler.graph.cancellation import cancel_terms
from monro.compiler.graph.compound import ComplexExpr, ExprArray
from monro.compiler.graph.expression import (
    CARET_ERROR_MESSAGE,
    Expr,
    Index,
    Kind,
    Value,
    apply_operation,
    convert_to_expr,
    is_constant,
    make_constant,
    make_symbol,
    sort_topologically,
)
from monro.compiler.graph.functions import (
    LANE_INDEX,
    cos,
    detach,
    exp,
    expit,
    expm1,
    extract_lane,
    floor,
    from_bits,
    is_finite,
    lane_any,
    lane_max,
    lane_min,
    lane_sum,
    log,
    log1p,
    log_gamma,
    log_normal_cdf,
    logit,
    maximum,
    minimum,
    normal_cdf,
    normal_quantile,
    replace_value,
    sin,
    softplus,
    sqrt,
    sum_terms,
    tanh,
    to_bits,
    where,
)
from monro.compiler.graph.operations import get_numpy_function
from monro.compiler.graph.passes import (
    compute_derivatives,
    decode_graph,
    encode_graph,
    evaluate_graph,
    find_symbols,
    substitute_nodes,
)
from monro.compiler.graph.random import draw_bits, draw_normal, draw_uniform
from monro.compiler.graph.reachability import compute_reachability
from monro.compiler.graph.special import (
    compute_beta_fraction,
    compute_ratio_divergence,
    compute_stirling_error,
    log_scaled_factorial,
)
from monro.compiler.graph.tangents import compute_tangent_graphs
from monro.compiler.graph.trigonometry import arctan
from monro.compiler.runtime.adjoint_memory import ADJOINT_HEADER_SIZE, AdjointMemory
from monro.compiler.runtime.kernel import (
    FLOATS,
    INTS,
    Kernel,
    KernelArgument,
    PointerTable,
    Signature,
    allocate_aligned_zeros,
)
from monro.compiler.runtime.native import CompileTarget, compile_to_assembly, get_current_target
from monro.compiler.runtime.threads import WorkerPool, count_available_cores
from monro.compiler.tensors import Tensor, emit_contraction, emit_einsum, emit_fill, emit_projection, iterate_grid

__all__ = [
    "ADJOINT_HEADER_SIZE",
    "CARET_ERROR_MESSAGE",
    "FLOATS",
    "INTS",
    "LANE_COUNT",
    "LANE_INDEX",
    "NO_TANGENTS",
    "AdjointMemory",
    "AdjointProgram",
    "AffineForm",
    "Buffer",
    "CompileTarget",
    "CompiledModule",
    "ComplexExpr",
    "DualBuffer",
    "Expr",
    "ExprArray",
    "FunctionBuilder",
    "Index",
    "Kernel",
    "KernelArgument",
    "Kind",
    "ModuleBuilder",
    "PointerTable",
    "Signature",
    "Tangents",
    "Tensor",
    "Value",
    "Variable",
    "WorkerPool",
    "allocate_aligned_zeros",
    "apply_operation",
    "arctan",
    "cancel_terms",
    "combine_affine_forms",
    "compile_static_module",
    "compile_to_assembly",
    "compute_beta_fraction",
    "compute_derivatives",
    "compute_ratio_divergence",
    "compute_reachability",
    "compute_stirling_error",
    "compute_tangent_graphs",
    "convert_to_expr",
    "cos",
    "count_available_cores",
    "decode_graph",
    "detach",
    "draw_bits",
    "draw_normal",
    "draw_uniform",
    "emit_contraction",
    "emit_einsum",
    "emit_fill",
    "emit_projection",
    "encode_graph",
    "evaluate_graph",
    "exp",
    "expit",
    "expm1",
    "extract_lane",
    "find_affine_form",
    "find_symbols",
    "floor",
    "from_bits",
    "get_current_target",
    "get_numpy_function",
    "is_constant",
    "is_finite",
    "iterate_grid",
    "lane_any",
    "lane_max",
    "lane_min",
    "lane_sum",
    "log",
    "log1p",
    "log_gamma",
    "log_normal_cdf",
    "log_scaled_factorial",
    "logit",
    "make_constant",
    "make_symbol",
    "maximum",
    "minimum",
    "normal_cdf",
    "normal_quantile",
    "replace_value",
    "sin",
    "softplus",
    "sort_topologically",
    "sqrt",
    "substitute_nodes",
    "sum_terms",
    "tanh",
    "to_bits",
    "where",
]
