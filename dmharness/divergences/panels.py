"""The geometry that the CPU kernels share: costs between points, and gradients back to them.

Each cloud is cut into panels of as many points as a vector has lanes. A panel's costs are an array
[N, lanes], so every reduction over j is a loop down its rows with one point i in each lane.
Distances are sums of squared differences, which stay exact far from the origin.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmharness.divergences import simd
from dmharness.divergences.arrays import Array
from dmharness.divergences.compilation import inner
from dmharness.divergences.simd import (
    CACHE_LINE_BYTES,
    TILE,
    at_least,
    broadcast,
    full,
    load,
    store,
)

STORED_BYTES = 2**28
# Above this dimension, copying a cost from its mirror image is cheaper than computing it.
MIRROR_DIMENSION = 48
# The gradient takes partners in groups of this many, whose coordinates fit the first-level cache.
GROUP = 32


class Layout(NamedTuple):
    points: Array  # [R, N, d]
    weights: Array  # [R, N]
    split: int
    p: int
    floor: float
    costs: Array  # [R or 1, panels or 1, N, lanes]; an axis of length 1 is overwritten in turn
    columns: Array  # [d, lanes]: the current panel's points
    spare: Array  # [d, lanes]: results on their way from lanes to rows
    shares: Array  # [N, lanes]: the factor of each pair in the current panel's gradient
    partners: Array  # [N]: the point that each row of shares belongs to


def layout_fields(
    points: Array, weights: Array, split: int, p: int, floor: float, stored_replicas: int
) -> tuple[Any, ...]:
    """A `Layout` as a plain tuple, which numba's dispatcher recognises much faster."""
    _, size, dimension = points.shape
    lanes = simd.LANE_BYTES // points.itemsize
    panels = math.ceil(split / lanes) + math.ceil((size - split) / lanes)
    fits = 0 < stored_replicas * panels * size * simd.LANE_BYTES <= STORED_BYTES
    stored = (stored_replicas, panels) if fits else (1, 1)
    costs_start = 2 * dimension + size
    vectors = _aligned_vectors(costs_start + math.prod(stored) * size, lanes, points.dtype)
    return (
        points,
        weights,
        split,
        int(p),
        floor,
        vectors[costs_start:].reshape(*stored, size, lanes),
        vectors[:dimension],
        vectors[dimension : 2 * dimension],
        vectors[2 * dimension : costs_start],
        np.arange(size),
    )


def _aligned_vectors(count: int, lanes: int, precision: np.dtype[Any]) -> Array:
    """Uninitialised [count, lanes], starting on a cache line."""
    memory = np.empty(count * simd.LANE_BYTES + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray((count, lanes), precision, memory, -memory.ctypes.data % CACHE_LINE_BYTES)


@inner
def panel_count(layout: Layout) -> int:
    size, lanes = layout.shares.shape
    return int((layout.split + lanes - 1) // lanes + (size - layout.split + lanes - 1) // lanes)


@inner
def panel_points(layout: Layout, panel: int) -> tuple[int, int, int]:
    """The panel's cloud, its first point, and the point after its last."""
    size, lanes = layout.shares.shape
    in_x = (layout.split + lanes - 1) // lanes
    if panel < in_x:
        return 0, panel * lanes, min((panel + 1) * lanes, layout.split)
    start = layout.split + (panel - in_x) * lanes
    return 1, start, min(start + lanes, size)


@inner
def gather_columns(layout: Layout, replica: int, start: int, stop: int) -> None:
    _transpose(layout.points[replica, start:stop], layout.columns)


@inner
def gather_lanes(layout: Layout, values: Array, start: int, stop: int) -> Any:
    """`values[start:stop]` as a vector."""
    for lane in range(layout.spare.shape[1]):
        layout.spare[0, lane] = values[min(start + lane, stop - 1)]
    return load(layout.spare, 0)


@inner
def fill_costs(
    layout: Layout, replica: int, panel: int, costs: Array, first: int, last: int
) -> None:
    """The costs from the gathered panel to points first..last."""
    points, columns = layout.points[replica], layout.columns
    dimension = len(columns)
    if dimension > MIRROR_DIMENSION and layout.costs.shape[1] > 1:
        _, start, stop = panel_points(layout, panel)
        for earlier in range(panel):
            _, mirror_start, first = panel_points(layout, earlier)
            mirror = layout.costs[replica % len(layout.costs), earlier]
            _transpose(mirror[start:stop], costs[mirror_start:first])
    # Four points at a time share each load of the panel. The last four may overlap.
    for j0 in range(first, last, 4):
        j1, j2, j3 = min(j0 + 1, last - 1), min(j0 + 2, last - 1), min(j0 + 3, last - 1)
        sum0 = sum1 = sum2 = sum3 = full(costs, 0)
        for k in range(dimension):
            column = load(columns, k)
            gap0, gap1 = column - broadcast(points, j0, k), column - broadcast(points, j1, k)
            gap2, gap3 = column - broadcast(points, j2, k), column - broadcast(points, j3, k)
            sum0, sum1 = sum0 + gap0 * gap0, sum1 + gap1 * gap1
            sum2, sum3 = sum2 + gap2 * gap2, sum3 + gap3 * gap3
        half = full(costs, 0.5 if layout.p == 2 else 1)
        store(costs, j0, sum0 * half)
        store(costs, j1, sum1 * half)
        store(costs, j2, sum2 * half)
        store(costs, j3, sum3 * half)
        if layout.p == 1:
            for j in range(j0, j3 + 1):
                store(costs, j, at_least(simd.sqrt(load(costs, j)), full(costs, layout.floor)))


@inner
def pull(layout: Layout, replica: int, start: int, stop: int, count: int, gradient: Array) -> None:
    """gradient[i] = w_i Σ_j shares[j, i] (point_i - partner_j), over the first `count` partners."""
    points, columns, spare = layout.points[replica], layout.columns, layout.spare
    weights = gather_lanes(layout, layout.weights[replica], start, stop)
    last = len(columns) - 1
    for k in range(last + 1):
        store(spare, k, full(points, 0))
    for group in range(0, count, GROUP):
        # Four coordinates at a time share each load of the shares. The last four may overlap.
        for k0 in range(0, last + 1, 4):
            k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
            column0, column1 = load(columns, k0), load(columns, k1)
            column2, column3 = load(columns, k2), load(columns, k3)
            sum0, sum1 = load(spare, k0), load(spare, k1)
            sum2, sum3 = load(spare, k2), load(spare, k3)
            for row in range(group, min(group + GROUP, count)):
                share, j = load(layout.shares, row), layout.partners[np.uintp(row)]
                sum0 += share * (column0 - broadcast(points, j, k0))
                sum1 += share * (column1 - broadcast(points, j, k1))
                sum2 += share * (column2 - broadcast(points, j, k2))
                sum3 += share * (column3 - broadcast(points, j, k3))
            store(spare, k0, sum0)
            store(spare, k1, sum1)
            store(spare, k2, sum2)
            store(spare, k3, sum3)
    for k in range(last + 1):
        store(spare, k, load(spare, k) * weights)
    _transpose(spare, gradient[replica, start:stop])


@inner
def _transpose(source: Array, target: Array) -> None:
    """Fill `target` from `source`. Lanes past the end of the source repeat its last row."""
    rows, columns = target.shape
    tiled_rows, tiled_columns = rows // TILE * TILE, min(columns, len(source)) // TILE * TILE
    for column in range(0, tiled_columns, TILE):
        for row in range(0, tiled_rows, TILE):
            simd.transpose_tile(source, target, row, column)
    for row in range(0 if tiled_columns < columns else tiled_rows, rows):
        for column in range(tiled_columns if row < tiled_rows else 0, columns):
            target[row, column] = source[min(column, len(source) - 1), row]
