"""The network that the methods of a table share: a model, a latent and a linear head."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from dmharness.backbones.fine_tuning import FineTuned
from dmharness.contracts.method import Setup
from dmharness.contracts.model import Model
from dmharness.contracts.task import Predictions, Split
from dmharness.preprocessing.lazy import Inputs
from dmharness.training.layers import Linear, evaluating, gaussian_log_density
from dmharness.training.randomness import Randomness, row_noise

# A posterior that starts as wide as the prior drowns the signal for hundreds of steps.
INITIAL_LOG_DEVIATION = -2.0
ROWS_PER_BLOCK = 512
VALUES_PER_BLOCK = 1 << 21
"""The most input values that one replica predicts at a time. Large images come in fewer rows."""
MOST_PROBED_ROWS = 100_000
"""More rows would hardly move a linear probe, and every replica holds their latents."""


class Output(NamedTuple):
    latent: Tensor  # [R, n, latent]
    logits: Tensor  # [R, n, classes]
    log_density: Tensor | None  # [R, n]


class Network(nn.Module):
    """Training, evaluation and saved models all run this one forward pass."""

    def __init__(
        self, family: type[Model], options: Sequence[Model.Options], setup: Setup, sampled: bool
    ) -> None:
        """With `sampled`, the latent is a draw from a Gaussian posterior. With no classes, the
        head gives the mean and the log deviation of a Gaussian forecast."""
        super().__init__()
        randomness, self.latent_width = setup.randomness, options[0].latent
        self.model = family(options, setup).to(randomness.device)
        for name, values in self.model.state_dict().items():
            if values.shape[:1] != (len(options),):
                raise TypeError(
                    f"'{name}' of the model '{family.name}' lacks the leading replica axis. Build "
                    "layers with dmharness.training.layers, and keep constants as plain attributes"
                )
        with torch.no_grad(), evaluating(self.model), randomness.repeated():
            hidden = self.model(
                torch.zeros(len(options), 2, *setup.shape, device=randomness.device)
            )
        if not isinstance(hidden, Tensor) or hidden.shape[:-1] != (len(options), 2):
            raise TypeError(f"the model '{family.name}' must return one tensor [R, n, width]")
        self.mean = Linear(hidden.shape[2], self.latent_width, randomness)
        self._classes = setup.classes or 2
        self.head = Linear(self.latent_width, self.model.head_width or self._classes, randomness)
        # All rows share one spread. Were it a function of the row, the model would widen it for
        # unlabelled rows, where no task loss objects, until their predictions were noise.
        self.log_deviation = nn.Parameter(torch.zeros_like(self.mean.bias)) if sampled else None

        self.backbones: dict[int, FineTuned] = {}
        """The fine-tuned backbone of each seed, if there is one. It is saved apart."""
        self._layer_norm = options[0].layer_norm
        self.has_dropout = any(each.dropout for each in options)
        self._dropped = setup.per_replica([each.dropout for each in options])[:, None, None]
        self._kept = setup.per_replica([1 - each.dropout for each in options])[:, None, None]

    @property
    def sampled(self) -> bool:
        return self.log_deviation is not None

    def forward(
        self, inputs: Tensor, noise: Tensor | None, dropout: Randomness | None = None
    ) -> Output:
        """`noise` [R, n, latent] is standard normal, and needed only by a sampled latent."""
        hidden = self.model(inputs)
        if self._layer_norm:
            hidden = functional.layer_norm(hidden, hidden.shape[2:])
        latent, log_density = self.mean(hidden).float(), None
        if self.log_deviation is not None and noise is not None:
            log_deviation = self.log_deviation + INITIAL_LOG_DEVIATION
            mean, deviation = latent, log_deviation.exp()
            latent = torch.addcmul(mean, noise, deviation)
            # The gradient reaches the density through the sample alone. The part that is left out
            # averages 0, and in a tight bound it is noise that drowns the task's gradient.
            scores = (latent - mean.detach()) / deviation.detach()
            log_density = gaussian_log_density(scores.square(), log_deviation.detach())
        seen = latent
        if dropout is not None and self.has_dropout:
            seen = latent * dropout.uniform(*latent.shape[1:]).ge_(self._dropped).div_(self._kept)
        return Output(latent, self.model.logits(inputs, self.head(seen)), log_density)

    @torch.no_grad()
    def outputs(
        self, inputs: Mapping[int, Inputs], seeds: Sequence[int]
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """Return each replica's logits and latents for its own seed's inputs, repeatably."""
        device, classes = self.head.weight.device, self._classes
        count, *shape = inputs[seeds[0]].shape

        def stacked(blocks: Mapping[int, Tensor]) -> Tensor:
            # The trials of a stack share one seed, whose rows cross to the device once.
            sent = {seed: block.to(device) for seed, block in blocks.items()}
            return torch.stack([sent[seed] for seed in seeds])

        latents = np.empty((len(seeds), count, self.latent_width), dtype=np.float32)
        logits = np.empty((len(seeds), count, classes), dtype=np.float64)
        most = ROWS_PER_BLOCK if device.type == "cpu" else 8 * ROWS_PER_BLOCK
        size = max(1, min(most, VALUES_PER_BLOCK // math.prod(shape)))
        with evaluating(self):
            for start in range(0, count, size):
                rows = slice(start, start + size)
                blocks = {seed: torch.from_numpy(np.asarray(x[rows])) for seed, x in inputs.items()}
                noise = None
                if self.sampled:
                    width = self.latent_width
                    noise = stacked({seed: row_noise(x, seed, width) for seed, x in blocks.items()})
                output = self(stacked(blocks), noise)
                latents[:, rows] = output.latent.cpu().numpy()
                logits[:, rows] = output.logits.cpu().numpy()
        return logits, latents

    def predict(self, splits: Mapping[int, Split], seeds: Sequence[int]) -> list[Predictions]:
        """Return each replica's predictions for its own seed's split."""
        inputs = {seed: split.inputs for seed, split in splits.items()}
        for seed, backbone in self.backbones.items():
            inputs[seed] = backbone.in_prediction(inputs[seed], splits[seed].media_columns)
        outputs = self.outputs(inputs, seeds)
        return [
            Predictions(split.inputs, logits, latent, split.labels, split.groups)
            for split, logits, latent in zip(map(splits.__getitem__, seeds), *outputs, strict=True)
        ]

    def fit_linear_probe(self, train: Mapping[int, Split], seeds: Sequence[int]) -> None:
        """Set each replica's head by logistic regression on its frozen latent."""
        from sklearn.linear_model import LogisticRegression

        samples = {seed: _labelled_sample(split) for seed, split in train.items()}
        for replica, encoded in enumerate(self.predict(samples, seeds)):
            latent = encoded.latent.astype(np.float64)
            if not np.isfinite(latent).all():
                continue
            centre, spread = latent.mean(0), latent.std(0) + 1e-12
            fitted = LogisticRegression(max_iter=1000)
            weights = samples[seeds[replica]].weights
            weights = None if weights is None else weights / weights.mean()
            fitted.fit((latent - centre) / spread, encoded.labels, weights)
            slopes = (fitted.coef_ / spread).T
            # With two classes there is one row of coefficients, for the second against the first.
            scored = fitted.classes_[-slopes.shape[1] :]
            weight = np.zeros(self.head.weight.shape[1:])
            bias = np.full(weight.shape[1], -30.0)
            bias[fitted.classes_] = 0
            weight[:, scored], bias[scored] = slopes, fitted.intercept_ - centre @ slopes
            self.head.weight.detach()[replica] = torch.from_numpy(weight)
            self.head.bias.detach()[replica] = torch.from_numpy(bias)


def _labelled_sample(split: Split) -> Split:
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(split.labelled))
    rows = np.sort(shuffled[:MOST_PROBED_ROWS])
    return split.where(rows)
