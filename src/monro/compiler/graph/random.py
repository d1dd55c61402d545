"""Counter-based random numbers: a value depends on its key alone, never on the order of work or the thread."""

from monro.compiler.graph.expression import Expr, Value, convert_to_expr, make_constant
from monro.compiler.graph.functions import from_bits, normal_quantile, to_bits


def draw_bits(key: Value, *counters: Value) -> Expr:
    """Return 64 random bits, which also serve as a key. Each counter costs one round of SplitMix64.

    Begin with `draw_bits(0, seed, ...)`, so that consecutive seeds are uncorrelated. Put the counters that change
    least often first: their rounds are hoisted out of loops.
    """
    state = convert_to_expr(key, "int")
    for counter in counters:
        state = state + (convert_to_expr(counter, "int") + 1) * make_constant(0x9E3779B97F4A7C15, "int")
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state = state ^ (state >> 31)
    return state


def draw_uniform(bits: Expr) -> Expr:
    """Return a uniform variate strictly between 0 and 1, from the highest 52 of `bits`."""
    return from_bits((bits >> 12) | to_bits(1.0)) - (1 - 2.0**-53)


def draw_normal(bits: Expr) -> Expr:
    """Return a standard normal variate, by inversion of `draw_uniform(bits)`."""
    return normal_quantile(draw_uniform(bits))
