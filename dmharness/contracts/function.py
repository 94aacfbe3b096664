"""A plain function of two point sets as a whole method."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dmharness.contracts.method import Cloud, Method, PairwiseMethod, Setup
from dmharness.errors import PluginError
from dmharness.training.randomness import seeded_globals

Function = Callable[[Tensor, Tensor], Tensor]


class FunctionMethod(PairwiseMethod):
    """Calls `function` once for each replica, while the model stays stacked."""

    function: Function

    def __init__(self, options: Sequence[Method.Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.randomness = setup.randomness

    def between(self, first: Cloud, second: Cloud) -> Tensor:
        xs, ys = self._unweighted(first), self._unweighted(second)
        # Libraries raise on NaN, which would take the healthy replicas down with that one.
        healthy = (xs.detach().sum((1, 2)) + ys.detach().sum((1, 2))).isfinite().tolist()
        seeds = (self.randomness.uniform() * 2**24).long().tolist()
        return torch.stack(
            [
                self._call(x, y, seed) if finite else x.new_tensor(torch.nan)
                for x, y, seed, finite in zip(xs, ys, seeds, healthy, strict=True)
            ]
        )

    def _call(self, x: Tensor, y: Tensor, seed: int) -> Tensor:
        """The global generators follow the replica's own stream, whatever shares its stack."""
        # geomloss, for one, switches gradients back on whatever mode it was called in.
        with seeded_globals([seed], x.device), torch.set_grad_enabled(torch.is_grad_enabled()):
            value = type(self).function(x, y)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
            raise TypeError(f"'{self.name}' must return a tensor with one element, not {found}")
        if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad) > value.requires_grad:
            raise TypeError(f"'{self.name}' returned a value with no gradient, so it cannot train")
        return value.reshape(()).to(x)

    def _unweighted(self, cloud: Cloud) -> Tensor:
        """One point for each data row, drawn by weight, with the gradient of the row's mean.

        The function cannot see weights, so without this it would ignore a forecast altogether.
        """
        if cloud.weights is None:
            return cloud.points
        count = cloud.points.shape[1]
        if cloud.rows is None:
            shares = cloud.weights[:, None, :].expand(-1, count, -1)
        else:
            shares = cloud.weights[:, None, :] * (cloud.rows.unique()[:, None] == cloud.rows)
        shares = shares / shares.sum(2, keepdim=True)
        thresholds = self.randomness.uniform(shares.shape[1], 1)
        chosen = torch.searchsorted(shares.detach().cumsum(2), thresholds, right=True)
        drawn = cloud.points.take_along_dim(chosen.clamp(max=count - 1), dim=1)
        return drawn + (shares - shares.detach()) @ cloud.points.detach()


class Divergence:
    """The result of `@divergence`: still the function, with the method made from it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        body = {
            "name": function.__name__,
            "function": staticmethod(function),
            "__doc__": inspect.getdoc(function),
            "__module__": function.__module__,
            # Where pickle finds the class once this object has taken the function's name.
            "__qualname__": f"{function.__qualname__}.method",
        }
        self.method: type[Method] = type(f"{function.__name__}_method", (FunctionMethod,), body)

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return self.function(x, y)


def divergence(function: Function) -> Divergence:
    """Make a method, for every task, of a differentiable `function([n, d], [m, d]) -> scalar`."""
    if not hasattr(function, "__name__"):
        raise PluginError(
            f"a {type(function).__name__} has no name to give the method. Call it from a function "
            "of (x, y), and put @dmharness.divergence on that."
        )
    return Divergence(function)
