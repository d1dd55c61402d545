"""Calls compiled functions from Python, with NumPy arrays as arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler.runtime.native import NativeLibrary

# The parameter types of arrays. Those of scalars are `int` and `float`.
FLOATS = np.float64
INTS = np.int64

Signature: TypeAlias = Mapping[str, type]
KernelArgument: TypeAlias = "float | np.generic | NDArray[np.generic] | PointerTable"

_SCALAR_C_TYPES: dict[type, type] = {int: ctypes.c_int64, float: ctypes.c_double}
_DTYPES: dict[type, np.dtype[Any]] = {FLOATS: np.dtype(FLOATS), INTS: np.dtype(INTS)}
_view_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def _get_array_address(array: object, dtype: type, name: str) -> int:
    if isinstance(array, PointerTable):
        array = array.addresses
    if isinstance(array, np.ndarray) and array.dtype == _DTYPES[dtype]:
        try:
            return ctypes.addressof(_view_byte(array))
        except (TypeError, ValueError):
            # The buffer protocol is several times as fast as `array.ctypes`, but refuses an empty or read-only array.
            if array.flags.c_contiguous:
                return array.ctypes.data
    raise TypeError(f"{name} must be a contiguous array of {dtype.__name__}.")


def allocate_aligned_zeros(size: int) -> NDArray[np.float64]:
    """Return `size` zeros that start on a cache line: a vector that straddles two lines costs two loads."""
    padded = np.zeros(size + 8)
    offset = -ctypes.addressof(_view_byte(padded.data)) % 64 // 8
    return padded[offset : offset + size]


class PointerTable:
    """Several arrays passed as one `INTS` argument. In a kernel, `argument.load_buffer(i, kind)` is array i."""

    def __init__(self, arrays: Sequence[NDArray[np.generic]]) -> None:
        self.arrays = tuple(arrays)
        self.addresses = np.array(
            [_get_array_address(x, FLOATS if x.dtype == FLOATS else INTS, f"Array {i}") for i, x in enumerate(arrays)],
            INTS,
        )


class Kernel:
    """A compiled function, called with keyword arguments. It releases the GIL while it runs."""

    def __init__(self, library: NativeLibrary, name: str, signature: Signature) -> None:
        self._library = library  # Keeps the machine code alive.
        self.address = library.get_function_address(name)
        self.signature = signature
        self._c_types = [_SCALAR_C_TYPES.get(type_, ctypes.c_void_p) for type_ in signature.values()]
        self._function = ctypes.CFUNCTYPE(None, *self._c_types)(self.address)
        # ctypes rejects an Ellipsis as a missing argument, whereas it would pass None as a null pointer.
        self._converted_arguments: dict[str, object] = dict.fromkeys(signature, ...)
        self._bound_arguments: dict[str, KernelArgument] = {}  # Keeps the arrays alive.

    def _convert_arguments(self, arguments: Mapping[str, KernelArgument]) -> dict[str, object]:
        converted = self._converted_arguments.copy()
        for name, value in arguments.items():
            parameter_type = self.signature[name]
            if parameter_type in _SCALAR_C_TYPES:
                converted[name] = parameter_type(value)
            else:
                converted[name] = _get_array_address(value, parameter_type, name)
        return converted

    def bind_arguments(self, **arguments: KernelArgument) -> Kernel:
        """Return a copy with some `arguments` fixed, so that they are not validated at every call."""
        bound = object.__new__(Kernel)  # `copy.copy` takes ten times as long.
        vars(bound).update(vars(self))
        bound._converted_arguments = self._convert_arguments(arguments)
        bound._bound_arguments = self._bound_arguments | arguments
        return bound

    def prepare_call(self, **arguments: KernelArgument) -> Callable[[], None]:
        """Return a call with all arguments fixed and converted to ctypes, which has the lowest overhead."""
        bound = self.bind_arguments(**arguments)
        values = zip(self._c_types, bound._converted_arguments.values(), strict=True)
        call = partial(self._function, *(c_type(value) for c_type, value in values))
        vars(call)["owner"] = bound
        return call

    def __call__(self, **arguments: KernelArgument) -> None:
        self._function(*self._convert_arguments(arguments).values())
