"""How the CPU kernels are compiled and cached."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from dmharness.divergences import simd

# Without numba's runtime a kernel cannot allocate, and so counts no references to its slices.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SOURCES_CHECKSUM = zlib.crc32(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("[a-z]*.py")))
)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it."""
    # numba watches only the function's own file, and would miss a change to the code that it calls.
    # It names its cache after the function, so the name carries a checksum of the whole package.
    # It carries the vector width too: a kernel misreads arrays that are laid out for another one.
    function.__qualname__ += f"_{_SOURCES_CHECKSUM:08x}_{simd.LANE_BYTES}"
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        return numba.njit(function, **_OPTIONS)


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, and that is cached with its callers."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return numba.njit(function, **options)
