"""Pairwise reductions on the CPU: compiled, vectorised and single-threaded.

Each cloud is cut into panels of as many points as a vector has lanes. A panel's costs are an array
[N, lanes], so every reduction over j is a loop down its rows with one point i in each lane.
Distances are sums of squared differences, which stay exact far from the origin.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dmharness.divergences import simd
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.simd import at_least, broadcast, full, load, store

Array = NDArray[Any]

STORED_BYTES = 2**28
# Above this dimension, copying a cost from its mirror image is cheaper than computing it.
MIRROR_DIMENSION = 48
# Long sums are taken in runs of this many terms, to hold down their rounding error.
RUN = 256
LOG2_E = math.log2(math.e)


class _Layout(NamedTuple):
    points: Array  # [R, N, d]
    split: int
    p: int
    floor: float
    costs: Array  # [R or 1, panels or 1, N, lanes]; an axis of length 1 is overwritten in turn
    columns: Array  # [d, lanes]: the current panel's points
    shares: Array  # [N, lanes]: the factor of each pair in the current panel's gradient
    spare: Array  # [d, lanes]: results on their way from lanes to rows


class NumbaPairs:
    """See `Pairs`."""

    def __init__(self, clouds: Clouds, p: int, floor: float) -> None:
        self.clouds, self.p, self.floor = clouds, p, floor
        self.points = clouds.points.numpy()
        self._costs_ready = False

    def update(self, potentials: Tensor, temperature: Tensor, active: Tensor, step: float) -> None:
        table = potentials.numpy()
        self._softmin(table, temperature, active.numpy(), step, self._no_gradient())

    def softmin(
        self, potentials: Tensor, temperature: Tensor, gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        table = potentials.numpy().copy()
        pulls = np.empty_like(self.points) if gradient else self._no_gradient()
        self._softmin(table, temperature, np.ones((len(table), 2, 2), dtype=bool), 1.0, pulls)
        return torch.from_numpy(table), torch.from_numpy(pulls) if gradient else None

    def gaussian_sums(
        self, bandwidths: Tensor, rows: Tensor | None, factors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        replicas, size, dimension = self.points.shape
        precision = self.points.dtype
        table = np.empty((replicas, 2, size), precision)
        gradient = self._no_gradient() if factors is None else np.empty_like(self.points)
        _gaussian_sums(
            self._layout(1 if dimension > MIRROR_DIMENSION else 0),
            self.clouds.weights.numpy(),
            np.sort(bandwidths.numpy())[:, ::-1].copy(),
            # NaN equals nothing, so it drops no pair.
            np.full(size, np.nan, precision) if rows is None else rows.numpy().astype(precision),
            np.zeros((replicas, 2, 2), precision) if factors is None else factors.numpy(),
            table,
            gradient,
        )
        return torch.from_numpy(table), None if factors is None else torch.from_numpy(gradient)

    def _softmin(
        self, table: Array, temperature: Tensor, active: Array, step: float, gradient: Array
    ) -> None:
        self._costs_ready = _softmin(
            self._kept_layout,
            self._costs_ready,
            self._log_weights,
            temperature.numpy(),
            active,
            step,
            table,
            gradient,
        )

    @cached_property
    def _kept_layout(self) -> tuple[Any, ...]:
        return self._layout(len(self.points))

    @cached_property
    def _log_weights(self) -> Array:
        return self.clouds.weights.log2().numpy()

    def _layout(self, stored_replicas: int) -> tuple[Any, ...]:
        """A `_Layout` as a plain tuple, which numba's dispatcher recognises much faster."""
        _, size, dimension = self.points.shape
        split, precision = self.clouds.split, self.points.dtype
        lanes = simd.LANE_BYTES // precision.itemsize
        panels = math.ceil(split / lanes) + math.ceil((size - split) / lanes)
        fits = 0 < stored_replicas * panels * size * simd.LANE_BYTES <= STORED_BYTES
        stored = (stored_replicas, panels) if fits else (1, 1)
        costs_end = math.prod(stored) * size
        vectors = _aligned_vectors(costs_end + size + 2 * dimension, lanes, precision)
        return (
            self.points,
            split,
            int(self.p),
            self.floor,
            vectors[:costs_end].reshape(*stored, size, lanes),
            vectors[-dimension:],
            vectors[costs_end : costs_end + size],
            vectors[-2 * dimension : -dimension],
        )

    def _no_gradient(self) -> Array:
        return self.points[:0]


def _aligned_vectors(count: int, lanes: int, precision: np.dtype[Any]) -> Array:
    """Uninitialised [count, lanes]. torch aligns memory to cache lines, and numpy does not."""
    memory = torch.empty(count * simd.LANE_BYTES, dtype=torch.uint8, device="cpu")
    return memory.numpy().view(precision).reshape(count, lanes)


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, error_model="numpy")
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        return numba.njit(function, error_model="numpy")


def _inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, and that is cached with its callers."""
    options: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)


@_compiled
def _softmin(
    fields: tuple[Any, ...],
    costs_ready: bool,
    log_weights: Array,
    temperatures: Array,
    active: Array,
    step: float,
    table: Array,
    gradient: Array,
) -> bool:
    """Update `table`, and fill `gradient` unless it is empty. Returns whether costs were kept."""
    layout = _Layout(*fields)
    replicas, size, _ = layout.points.shape
    keeps_costs, wants_gradient = layout.costs.shape[1] > 1, len(gradient) > 0
    shares = layout.shares
    offsets = np.empty((2, size), table.dtype)
    for replica in range(replicas):
        rate = LOG2_E / temperatures[replica]
        for side in range(2):
            for j in range(size):
                offsets[side, j] = log_weights[replica, j] + table[replica, side, j] * rate
        for panel in range(_panel_count(layout)):
            side, start, stop = _panel_points(layout, panel)
            costs = layout.costs[replica % len(layout.costs), panel if keeps_costs else 0]
            if wants_gradient or not costs_ready:
                _gather_columns(layout, replica, start, stop)
            if keeps_costs and not costs_ready:
                _fill_costs(layout, replica, panel, costs, 0, size)
            for source in range(2):
                if not active[replica, source, side]:
                    continue
                first, last = (layout.split, size) if source else (0, layout.split)
                if not keeps_costs:
                    _fill_costs(layout, replica, panel, costs, first, last)
                peak, total = _exponentials(costs, offsets, side, rate, first, last, shares)
                store(layout.spare, 0, (peak + simd.log2(total)) / full(table, -rate))
                entries, softmins = table[replica, source, start:stop], layout.spare[0]
                for i in range(stop - start):
                    entries[i] = (1 - step) * entries[i] + step * softmins[i]
                if wants_gradient:
                    scale = full(table, -1 if source == side else 1) / total
                    for j in range(first, last):
                        share = load(shares, j) * scale
                        if layout.p == 1:
                            distance, floor = load(costs, j), full(table, layout.floor)
                            share = simd.zero_up_to(share / distance, distance, floor)
                        store(shares, j, share)
            if wants_gradient:
                _pull(layout, replica, start, stop, gradient)
    return bool(keeps_costs)


@_compiled
def _gaussian_sums(
    fields: tuple[Any, ...],
    weights: Array,
    bandwidths: Array,
    rows: Array,
    factors: Array,
    table: Array,
    gradient: Array,
) -> None:
    """Fill `table`, and `gradient` unless it is empty. `bandwidths` are in falling order."""
    layout = _Layout(*fields)
    replicas, size, _ = layout.points.shape
    count, shares = bandwidths.shape[1], layout.shares
    rates = np.empty(bandwidths.shape, table.dtype)
    halved = np.zeros(count, np.int64)
    # The fourth power of a kernel value under this would be a denormal number.
    negligible = full(table, 2 ** (simd.LOWEST_EXPONENT / 4))
    for replica in range(replicas):
        for b in range(count):
            rates[replica, b] = -LOG2_E / (bandwidths[replica, b] * bandwidths[replica, b])
            # Half the bandwidth is the fourth power of the kernel, with four times its rounding
            # error: so no more than twice in a row.
            halves = b > 0 and 2 * bandwidths[replica, b] == bandwidths[replica, b - 1]
            halved[b] = (halved[b - 1] + 1) % 3 if halves else 0
        for panel in range(_panel_count(layout)):
            side, start, stop = _panel_points(layout, panel)
            costs = layout.costs[0, panel % layout.costs.shape[1]]
            _gather_columns(layout, replica, start, stop)
            _fill_costs(layout, replica, panel, costs, 0, size)
            for lane in range(costs.shape[1]):
                layout.spare[0, lane] = rows[min(start + lane, stop - 1)]
            panel_rows = load(layout.spare, 0)
            for source in range(2):
                first, last = (layout.split, size) if source else (0, layout.split)
                factor = full(table, factors[replica, source, side] / (count * LOG2_E))
                total = full(table, 0)
                for run in range(first, last, RUN):
                    partial = full(table, 0)
                    for j in range(run, min(run + RUN, last)):
                        cost = load(costs, j)
                        term = kernel = slope = full(table, 0)
                        for b in range(count):
                            rate = broadcast(rates, replica, b)
                            if halved[b]:
                                term = simd.zero_up_to(term, term, negligible)
                                term *= term
                                term *= term
                            else:
                                term = simd.exp2(cost * rate)
                            kernel += term
                            slope += term * rate
                        weight = broadcast(weights, replica, j)
                        weight = simd.zero_if_equal(weight, panel_rows, full(table, rows[j]))
                        partial += weight * kernel
                        store(shares, j, weight * slope * factor)
                    total += partial
                store(layout.spare, 0, total / full(table, count))
                for i in range(start, stop):
                    table[replica, source, i] = layout.spare[0, i - start]
            if len(gradient) > 0:
                _pull(layout, replica, start, stop, gradient)


@_inner
def _exponentials(
    costs: Array, offsets: Array, side: int, rate: float, first: int, last: int, terms: Array
) -> tuple[Any, Any]:
    """Fill terms[j] with 2^(offsets[side, j] - rate costs[j] - peak). Returns peak and the sum."""
    rates, peak, total = full(costs, rate), full(costs, -np.inf), full(costs, 0)
    for j in range(first, last):
        peak = at_least(peak, broadcast(offsets, side, j) - load(costs, j) * rates)
    for run in range(first, last, RUN):
        partial = full(costs, 0)
        for j in range(run, min(run + RUN, last)):
            term = simd.exp2(broadcast(offsets, side, j) - load(costs, j) * rates - peak)
            partial += store(terms, j, term)
        total += partial
    return peak, total


@_inner
def _panel_count(layout: _Layout) -> int:
    size, lanes = layout.shares.shape
    return int((layout.split + lanes - 1) // lanes + (size - layout.split + lanes - 1) // lanes)


@_inner
def _panel_points(layout: _Layout, panel: int) -> tuple[int, int, int]:
    """The panel's cloud, its first point, and the point after its last."""
    size, lanes = layout.shares.shape
    in_x = (layout.split + lanes - 1) // lanes
    if panel < in_x:
        return 0, panel * lanes, min((panel + 1) * lanes, layout.split)
    start = layout.split + (panel - in_x) * lanes
    return 1, start, min(start + lanes, size)


@_inner
def _gather_columns(layout: _Layout, replica: int, start: int, stop: int) -> None:
    """Lanes past the end of a cloud repeat its last point."""
    dimension, lanes = layout.columns.shape
    for lane in range(lanes):
        point = layout.points[replica, min(start + lane, stop - 1)]
        for k in range(dimension):
            layout.columns[k, lane] = point[k]


@_inner
def _fill_costs(
    layout: _Layout, replica: int, panel: int, costs: Array, first: int, last: int
) -> None:
    """The costs from the gathered panel to points first..last."""
    points, columns = layout.points[replica], layout.columns
    dimension, lanes = columns.shape
    if dimension > MIRROR_DIMENSION and layout.costs.shape[1] > 1:
        _, start, stop = _panel_points(layout, panel)
        for earlier in range(panel):
            mirror = layout.costs[replica % len(layout.costs), earlier]
            _, mirror_start, first = _panel_points(layout, earlier)
            for lane in range(lanes):
                row = mirror[min(start + lane, stop - 1)]
                for j in range(first - mirror_start):
                    costs[np.uintp(mirror_start + j), lane] = row[j]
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


@_inner
def _pull(layout: _Layout, replica: int, start: int, stop: int, gradient: Array) -> None:
    """gradient[i] = Σ_j shares[j, i] (point_i - point_j), for the gathered panel."""
    points, columns, spare = layout.points[replica], layout.columns, layout.spare
    size, dimension = points.shape
    # Four coordinates at a time share each load of the shares. The last four may overlap.
    for k0 in range(0, dimension, 4):
        k1, k2, k3 = (
            min(k0 + 1, dimension - 1),
            min(k0 + 2, dimension - 1),
            min(k0 + 3, dimension - 1),
        )
        column0, column1 = load(columns, k0), load(columns, k1)
        column2, column3 = load(columns, k2), load(columns, k3)
        sum0 = sum1 = sum2 = sum3 = full(points, 0)
        for j in range(size):
            share = load(layout.shares, j)
            sum0 += share * (column0 - broadcast(points, j, k0))
            sum1 += share * (column1 - broadcast(points, j, k1))
            sum2 += share * (column2 - broadcast(points, j, k2))
            sum3 += share * (column3 - broadcast(points, j, k3))
        store(spare, k0, sum0)
        store(spare, k1, sum1)
        store(spare, k2, sum2)
        store(spare, k3, sum3)
    for lane in range(stop - start):
        row = gradient[replica, start + lane]
        for k in range(dimension):
            row[k] = spare[k, lane]
