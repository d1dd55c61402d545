"""Runs expressions as compiled code, for the compiler's tests."""

import numpy as np

from monro.compiler import FLOATS, LANE_COUNT, ModuleBuilder, convert_to_expr, substitute_nodes


def map_lanes(outputs, inputs, lane_count=LANE_COUNT):
    """Evaluate `outputs` element by element in compiled code. `inputs` maps symbols to arrays that broadcast."""
    arrays = np.broadcast_arrays(*inputs.values())
    shape, size = arrays[0].shape, arrays[0].size
    block_count = -(-size // lane_count)
    table = np.zeros((len(arrays) + len(outputs), block_count * lane_count))
    table[: len(arrays), :size] = np.reshape(arrays, (len(arrays), size))
    module = ModuleBuilder(lane_count)
    f = module.add_function("map", table=FLOATS, block_count=int)
    with f.emit_for(f.scalars["block_count"]) as block:
        rows = f.buffers["table"].lanes + block
        loaded = {x: rows[i * f.scalars["block_count"]] for i, x in enumerate(inputs)}
        for i, result in enumerate(substitute_nodes([convert_to_expr(x) for x in outputs], loaded), len(arrays)):
            rows[i * f.scalars["block_count"]] = result
    module.compile_kernels()["map"](table=table, block_count=block_count)
    return [row[:size].reshape(shape) for row in table[len(arrays) :]]
