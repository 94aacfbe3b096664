"""An ordinary torch module, looped over the replicas of a stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dmharness.contracts.encoder import Encoder
from dmharness.training.randomness import Randomness


class LoopedEncoder(nn.Module):
    """[R, n, ...] to [R, n, outputs], with each of the module's tensors stacked along R."""

    def __init__(
        self, encoder: type[Encoder], shape: tuple[int, ...], randomness: Randomness
    ) -> None:
        super().__init__()
        self._device = randomness.device
        self._seeds = (randomness.uniform() * 2**24).long().tolist()
        self._steps = 0
        modules = []
        for replica in range(randomness.replicas):
            with self._seeded(replica):
                module = encoder.build(shape)
                if not isinstance(module, nn.Module):
                    kind = type(module).__name__
                    raise TypeError(f"the encoder '{encoder.name}' gave {kind}, not an nn.Module")
                # Lazy layers take their shapes, and their initial weights, from a first call.
                with torch.no_grad():
                    sample = module.to(self._device).eval()(
                        torch.zeros(2, *shape, device=self._device)
                    )
            if not isinstance(sample, Tensor) or sample.shape[:1] != (2,):
                raise TypeError(f"the encoder '{encoder.name}' must return one tensor [n, ...]")
            modules.append(module)
        self.outputs: int = sample[0].numel()
        # In a tuple, so that its own tensors do not count as ours.
        self._template = (modules[0],)

        states = [dict(chain(m.named_parameters(), m.named_buffers())) for m in modules]
        self._names = list(states[0])
        for number, name in enumerate(self._names):
            stacked = torch.stack([state[name].detach() for state in states])
            if states[0][name].requires_grad:
                self.register_parameter(f"tensor_{number}", nn.Parameter(stacked))
            else:
                self.register_buffer(f"tensor_{number}", stacked)

    def forward(self, inputs: Tensor, training: bool) -> Tensor:
        (module,) = self._template
        module.train(training)
        self._steps += training
        stacks = [getattr(self, f"tensor_{number}") for number in range(len(self._names))]
        # A buffer's rows are aliased rather than viewed: views share one version counter, so
        # one replica's update in place would spoil what autograd saved for another.
        parts = [s.unbind() if s.requires_grad else [row.data for row in s] for s in stacks]
        outputs = []
        for replica, rows in enumerate(inputs):
            tensors = {name: part[replica] for name, part in zip(self._names, parts, strict=True)}
            with self._seeded(replica, self._steps * training):
                outputs.append(functional_call(module, tensors, (rows,)).reshape(len(rows), -1))
        return torch.stack(outputs)

    @contextmanager
    def _seeded(self, replica: int, step: int = 0) -> Iterator[None]:
        """Initial weights and dropout come from the global generators."""
        on_gpu = self._device.type == "cuda"
        seed = (self._seeds[replica] + step * 0x9E3779B1) % 2**32
        with torch.random.fork_rng([self._device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield
