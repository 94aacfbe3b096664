"""Sinkhorn potentials, iterated until the divergence is known to be accurate.

Plain Sinkhorn updates need thousands of steps when the blur is small beside the distances. Here
they supply the value and gradient of the dual problem, as a function of the potential on y alone,
and L-BFGS climbs it at a falling series of temperatures.
"""

import math
import warnings
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from dmharness.divergences.arrays import Array, from_numbers, tensor_view, zeros
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise import pairs_of
from dmharness.divergences.relaxation import worth

Floats = NDArray[np.float64]

COOLING = 4
# Each temperature ends once no more than this share of y's mass is misplaced.
MASS_TOLERANCE = 1e-2
# The last one also needs the cost of moving that mass to be within this share of the divergence,
VALUE_TOLERANCE = 5e-3
# or, when the divergence is next to nothing, within this share of the typical cost.
ABSOLUTE_TOLERANCE = 1e-6
# At this share of the transport cost, cooling further would change the value by under 0.1%, while
# making the dual too sharp to climb.
NEGLIGIBLE_TEMPERATURE = 1e-5
SELF_TOLERANCE = 1e-4
MOST_STEPS = 5000


def converged_potentials(
    clouds: Clouds, p: int, blurs: Array, laxity: Array, debias: bool
) -> tuple[Array, Array]:
    """The table of potentials, and the temperatures [R] at which to take their last softmin."""
    tables, temperatures = [], []
    for replica, wanted in enumerate((blurs**p).tolist()):
        problem = _Problem(
            clouds.replica(replica), p, 0.0 if laxity is None else float(laxity[replica])
        )
        temperatures.append(problem.solve(wanted, debias))
        tables.append(problem.potentials)
    return clouds.xp.concatenate(tables), from_numbers(blurs, np.array(temperatures))


class _Dual(NamedTuple):
    value: float  # a lower bound on OT(x, y)
    shortfall: Floats  # the mass that each point of y lacks, which is also the value's gradient
    rerouting_cost: float  # an estimate of what making that up would add to the value


class _Problem:
    """The three transport problems of one replica."""

    def __init__(self, clouds: Clouds, p: int, laxity: float) -> None:
        self.pairs = pairs_of(clouds, p, laxity=zeros(clouds.weights, 1) + laxity)
        self.clouds, self.laxity = clouds, laxity
        points, weights = clouds.points[0], clouds.weights[0]
        self.potentials = zeros(points, 1, 2, len(points))
        x, y = clouds.sides
        self.on_x, self.on_y = self.potentials[0, 1, x], self.potentials[0, 0, y]
        self.x_weights, self.y_weights = _on_host(weights[x]), _on_host(weights[y])

        to_centre = ((points - weights @ points / 2) ** 2).sum(1) ** (p / 2) / p
        self.typical_cost = float(weights @ to_centre) / 2
        # About what it costs to move a unit of mass to or from each point of y.
        self.moving_cost = _on_host(to_centre[y]) + self.typical_cost

        self.x_to_y, self.y_to_x, self.within = (
            from_numbers(points, np.array([moves]))
            for moves in ([[0, 0], [1, 0]], [[0, 1], [0, 0]], [[0.5, 0], [0, 0.5]])
        )

    def solve(self, wanted: float, debias: bool) -> float:
        """Set the potentials. Returns their temperature, or NaN for input that is not finite."""
        if not (math.isfinite(self.typical_cost) and 0 < wanted < math.inf):
            return math.nan
        temperature = self._cool(wanted)
        self_cost = self._solve_self_transport(temperature) if debias else 0.0
        # Between clouds that are almost the same, y's potential against itself is the better start.
        starts = _on_host(self.on_y), _on_host(self.potentials[0, 1, self.clouds.split :])
        start = max(starts, key=lambda potential: self._evaluate(potential, temperature).value)
        last = self._climb(start, temperature, self_cost)
        if not self._finished(last, self_cost):
            warnings.warn(
                f"sinkhorn did not converge: the value {last.value - self_cost:.3g} may be "
                f"low by about {last.rerouting_cost:.3g}; a larger blur is easier to solve",
                RuntimeWarning,
                stacklevel=2,
            )
        return temperature

    def _cool(self, wanted: float) -> float:
        """Solve roughly at each temperature above `wanted`. Returns the one to solve closely."""
        levels = math.ceil(math.log(max(self.typical_cost / wanted, 1), COOLING))
        for level in range(levels, 0, -1):
            temperature = wanted * math.pow(COOLING, level)
            dual = self._climb(_on_host(self.on_y), temperature, None)
            if temperature <= NEGLIGIBLE_TEMPERATURE * dual.value:
                return temperature
        return wanted

    def _solve_self_transport(self, temperature: float) -> float:
        """(OT(x, x) + OT(y, y)) / 2. Each averaged update at least halves the error."""
        temperatures = zeros(self.potentials, 1) + temperature
        tolerance = SELF_TOLERANCE * min(temperature, self.typical_cost + 1e-9 * temperature)
        own = self.clouds.xp.zeros_like(self.clouds.weights)
        x, y = self.clouds.sides
        for _ in range(MOST_STEPS):
            self.pairs.update(self.potentials, temperatures, self.within)
            halves = self.potentials[:, 0, x], self.potentials[:, 1, y]
            previous, own = own, self.clouds.xp.concatenate(halves, axis=1)
            if not (abs(own - previous) * self.clouds.weights).sum() > tolerance:
                break
        total = float((worth(own, self.laxity) * self.clouds.weights).sum())
        return total * (1 + temperature * self.laxity / 2)

    def _climb(self, start: Floats, temperature: float, self_cost: float | None) -> _Dual:
        """Raise the dual value until `_finished`, or until rounding stops all progress."""
        from scipy.optimize import minimize  # slow to import, and training never needs it

        # In these units the dual's curvature is about the same along every coordinate.
        units = (
            0.1 * temperature / np.sqrt(self.y_weights + 0.01 / np.count_nonzero(self.y_weights))
        )
        last: _Dual

        def objective(offsets: Floats) -> tuple[float, Floats]:
            nonlocal last
            last = self._evaluate(start + units * offsets, temperature)
            if self._finished(last, self_cost):
                raise _Finished
            return -last.value / temperature, -last.shortfall * units / temperature

        options = {"maxfun": MOST_STEPS, "maxls": 50, "ftol": 0, "gtol": 0}
        # scipy's BLAS would share its tiny products among threads, at several times the cost.
        with _thread_pools().limit(limits=1, user_api="blas"), suppress(_Finished):
            best = minimize(
                objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options
            )
            objective(best.x)  # the last point tried need not be the best
        return last

    def _evaluate(self, potential: Floats, temperature: float) -> _Dual:
        """One Sinkhorn round from a potential on y."""
        temperatures = zeros(self.potentials, 1) + temperature
        tensor_view(self.on_y).copy_(torch.from_numpy(potential))
        self.pairs.update(self.potentials, temperatures, self.x_to_y)
        self.pairs.update(self.potentials, temperatures, self.y_to_x)
        excess = 1 + temperature * self.laxity
        log_received = (potential - excess * _on_host(self.on_y)) / temperature
        # The bound only keeps a point of zero weight from giving zero times infinity.
        wanted, received = np.expm1(np.minimum([-self.laxity * potential, log_received], 700))
        shortfall = self.y_weights * (wanted - received)
        value = excess * self.x_weights @ worth(_on_host(self.on_x), self.laxity)
        value += self.y_weights @ worth(potential, self.laxity)
        return _Dual(float(value), shortfall, float(np.abs(shortfall) @ self.moving_cost))

    def _finished(self, dual: _Dual, self_cost: float | None) -> bool:
        """`self_cost` is None before the last temperature."""
        if np.abs(dual.shortfall).sum() > MASS_TOLERANCE:
            return False
        return self_cost is None or dual.rerouting_cost <= max(
            VALUE_TOLERANCE * (dual.value - self_cost), ABSOLUTE_TOLERANCE * self.typical_cost
        )


class _Finished(Exception):
    """Leaves the optimiser, which has no way to take our stopping rule."""


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _on_host(values: Array) -> Floats:
    return tensor_view(values).cpu().numpy().copy()
