"""Pairwise reductions on the CPU: compiled, vectorised and single-threaded."""

import math
from typing import Any

import numpy as np

from dmharness.divergences import panels, simd
from dmharness.divergences.arrays import Array
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.compilation import inner, kernel
from dmharness.divergences.panels import Layout
from dmharness.divergences.simd import at_least, broadcast, full, load, store

# Long sums are taken in runs of this many terms, to hold down their rounding error.
RUN = 256
LOG2_E = math.log2(math.e)


class NumbaPairs:
    """See `Pairs`."""

    def __init__(self, clouds: Clouds, p: int, floor: float, laxity: Array) -> None:
        self.points, self.weights = np.ascontiguousarray(clouds.points), clouds.weights
        self._geometry = self.points, self.weights, clouds.split, p, floor
        self._support, self._laxity = clouds.support, laxity
        self._no_gradient = self.points[:0]
        self._softmin_memory: tuple[Any, ...] = ()
        self._costs_ready = False

    def diameters(self) -> Array:
        replicas, _, dimension = self.points.shape
        diameters = np.empty(replicas, self.points.dtype)
        corners = np.empty((2, dimension), self.points.dtype)
        _diameters(np.ascontiguousarray(self._support), corners, diameters)
        return diameters

    def update(self, potentials: Array, temperature: Array, moves: Array) -> None:
        self._softmin(potentials, temperature, moves, self._no_gradient)

    def softmin(
        self, potentials: Array, temperature: Array, moves: Array, gradient: bool
    ) -> tuple[Array, Array]:
        table = potentials.copy()
        pulls = np.empty_like(self.points) if gradient else self._no_gradient
        self._softmin(table, temperature, moves, pulls)
        return table, pulls if gradient else None

    def gaussian_sums(self, bandwidths: Array, rows: Array, factors: Array) -> tuple[Array, Array]:
        replicas, size, dimension = self.points.shape
        precision = self.points.dtype
        table = np.empty((replicas, 2, size), precision)
        gradient = self._no_gradient if factors is None else np.empty_like(self.points)
        rates = -LOG2_E / np.square(bandwidths, order="C")
        rates.sort()
        _gaussian_sums(
            panels.layout_fields(*self._geometry, int(dimension > panels.MIRROR_DIMENSION)),
            rates,
            # NaN equals nothing, so it drops no pair.
            np.full(size, np.nan, precision) if rows is None else rows,
            np.zeros((replicas, 2, 2), precision) if factors is None else factors,
            table,
            gradient,
        )
        return table, None if factors is None else gradient

    def _softmin(self, table: Array, temperature: Array, moves: Array, gradient: Array) -> None:
        if not self._softmin_memory:
            fields = panels.layout_fields(*self._geometry, len(self.points))
            self._softmin_memory = fields, np.log2(self.weights), np.empty_like(table[0])
        self._costs_ready = _softmin(
            *self._softmin_memory,
            self._costs_ready,
            temperature,
            self._laxity,
            moves,
            table,
            gradient,
        )


@kernel
def _diameters(points: Array, corners: Array, diameters: Array) -> None:
    replicas, size, dimension = points.shape
    low, high = corners[0], corners[1]
    for replica in range(replicas):
        for k in range(dimension):
            low[k] = high[k] = points[replica, 0, k]
        for j in range(size):
            for k in range(dimension):
                coordinate = points[replica, j, k]
                low[k], high[k] = min(low[k], coordinate), max(high[k], coordinate)
        squared = 0.0
        for k in range(dimension):
            squared += (high[k] - low[k]) * (high[k] - low[k])
        diameters[replica] = math.sqrt(squared)


@kernel
def _softmin(
    fields: tuple[Any, ...],
    log_weights: Array,
    offsets: Array,
    costs_ready: bool,
    temperatures: Array,
    laxities: Array,
    moves: Array,
    table: Array,
    gradient: Array,
) -> bool:
    """Update `table`, and fill `gradient` unless it is empty. Returns whether costs were kept."""
    layout = Layout(*fields)
    replicas, size, _ = layout.points.shape
    keeps_costs, wants_gradient = layout.costs.shape[1] > 1, len(gradient) > 0
    terms = layout.shares if wants_gradient else layout.shares[:0]
    for replica in range(replicas):
        rate = LOG2_E / temperatures[replica]
        laxity = laxities[replica]
        damped_rate = full(table, -rate - LOG2_E * laxity)
        for side in range(2):
            for j in range(size):
                offsets[side, j] = log_weights[replica, j] + table[replica, side, j] * rate
        for panel in range(panels.panel_count(layout)):
            side, start, stop = panels.panel_points(layout, panel)
            costs = layout.costs[replica % len(layout.costs), panel if keeps_costs else 0]
            if wants_gradient or not costs_ready:
                panels.gather_columns(layout, replica, start, stop)
            if keeps_costs and not costs_ready:
                panels.fill_costs(layout, replica, panel, costs, np.intp(0), size)
            partners = np.intp(0)
            for source in range(2):
                move = moves[replica, source, side]
                if move == 0:
                    continue
                first, last = (layout.split, size) if source else (0, layout.split)
                if not keeps_costs:
                    panels.fill_costs(layout, replica, panel, costs, first, last)
                peak, total = _exponentials(costs, offsets, side, rate, first, last, terms)
                softmin = (peak + simd.log2(total)) / damped_rate
                store(layout.spare, 0, softmin)
                entries, softmins = table[replica, source, start:stop], layout.spare[0]
                for i in range(stop - start):
                    entries[i] = (1 - move) * entries[i] + move * softmins[i]
                if wants_gradient:
                    scale = full(table, -1 if source == side else 1) / total
                    if laxity > 0:
                        scale *= simd.exp2(softmin * full(table, -LOG2_E * laxity))
                    partners = _keep_shares(layout, costs, scale, first, last, partners)
            if wants_gradient:
                panels.pull(layout, replica, start, stop, partners, gradient)
    return bool(keeps_costs)


@inner
def _exponentials(
    costs: Array, offsets: Array, side: int, rate: float, first: int, last: int, terms: Array
) -> tuple[Any, Any]:
    """The peak and the sum of 2^(offsets[side, j] - rate costs[j] - peak). Fills any `terms`."""
    rates, peak, total = full(costs, rate), full(costs, -np.inf), full(costs, 0)
    for j in range(first, last):
        peak = at_least(peak, broadcast(offsets, side, j) - load(costs, j) * rates)
    for run in range(first, last, RUN):
        partial = full(costs, 0)
        for j in range(run, min(run + RUN, last)):
            term = simd.exp2(broadcast(offsets, side, j) - load(costs, j) * rates - peak)
            partial += term
            if len(terms) > 0:
                store(terms, j, term)
            # This loop is busy with arithmetic, so the next call's costs can arrive meanwhile.
            simd.prefetch(costs, j + last - first)
        total += partial
    return peak, total


@inner
def _keep_shares(layout: Layout, costs: Array, scale: Any, first: int, last: int, kept: int) -> int:
    """Turn terms first..last into shares, after the `kept` so far. Returns the new number kept.

    At a small blur, most points are negligible to the whole panel, and are left out.
    """
    # The largest term is 1, so those left out add up to less than a rounding error.
    negligible = full(costs, np.finfo(costs.dtype).eps / (last - first))
    for j in range(first, last):
        term = load(layout.shares, j)
        share = term * scale
        if layout.p == 1:
            distance = load(costs, j)
            share = simd.zero_up_to(share / distance, distance, full(costs, layout.floor))
        store(layout.shares, kept, share)
        layout.partners[kept] = j
        kept += not simd.all_up_to(term, negligible)
    return kept


@kernel
def _gaussian_sums(
    fields: tuple[Any, ...],
    rates: Array,
    rows: Array,
    factors: Array,
    table: Array,
    gradient: Array,
) -> None:
    """Fill `table`, and `gradient` unless it is empty. The kernels are 2^(rate C), widest last."""
    layout = Layout(*fields)
    replicas, size, _ = layout.points.shape
    count, shares = rates.shape[1], layout.shares
    # The fourth power of a kernel value under this would be a denormal number.
    negligible = full(table, 2 ** (simd.LOWEST_EXPONENT / 4))
    for replica in range(replicas):
        powers = _fourth_powers(rates[replica])
        for panel in range(panels.panel_count(layout)):
            side, start, stop = panels.panel_points(layout, panel)
            costs = layout.costs[0, panel % layout.costs.shape[1]]
            panels.gather_columns(layout, replica, start, stop)
            panels.fill_costs(layout, replica, panel, costs, np.intp(0), size)
            panel_rows = panels.gather_lanes(layout, rows, start, stop)
            for source in range(2):
                first, last = (layout.split, size) if source else (0, layout.split)
                factor = full(table, factors[replica, source, side] / (count * LOG2_E))
                total = full(table, 0)
                for run in range(first, last, RUN):
                    partial = full(table, 0)
                    for j in range(run, min(run + RUN, last)):
                        cost = load(costs, j)
                        term = mixture = slope = full(table, 0)
                        pattern = powers
                        for b in range(count - 1, -1, -1):
                            rate = broadcast(rates, replica, b)
                            if pattern & 1:
                                term = simd.zero_up_to(term, term, negligible)
                                term *= term
                                term *= term
                            else:
                                term = simd.exp2(cost * rate)
                            pattern >>= 1
                            mixture += term
                            slope += term * rate
                        weight = broadcast(layout.weights, replica, j)
                        weight = simd.zero_if_equal(weight, panel_rows, full(table, rows[j]))
                        partial += weight * mixture
                        store(shares, j, weight * slope * factor)
                    total += partial
                store(layout.spare, 0, total / full(table, count))
                for i in range(start, stop):
                    table[replica, source, i] = layout.spare[0, i - start]
            if len(gradient) > 0:
                panels.pull(layout, replica, start, stop, size, gradient)


@inner
def _fourth_powers(rates: Array) -> int:
    """A bit for each kernel, from the widest, set to take it as the previous one's fourth power.

    That holds at half the bandwidth. It quadruples the rounding error: so at most twice in a row.
    """
    bits = in_a_row = 0
    for bit in range(1, min(len(rates), 63)):
        in_a_row = (in_a_row + 1) % 3 if rates[-1 - bit] == 4 * rates[-bit] else 0
        bits |= (in_a_row > 0) << bit
    return bits
