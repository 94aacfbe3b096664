"""Where stacks run: the hardware of a run, and the pools of workers on this machine.

Dask workers import this module, so it imports torch only inside functions.
"""

from __future__ import annotations

import math
import pickle
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import cloudpickle
import loky

from dmharness.errors import UserError, suggest
from dmharness.execution.process import Crash, Job, UnusableWorker, Worker

if TYPE_CHECKING:
    from dmharness.contracts.data import Data
    from dmharness.execution.code import Payload
    from dmharness.execution.work import Outcome, Stack

DEVICES = ("auto", "cpu", "cuda")
LONGEST_TIME_LIMIT = 365 * 24 * 3600


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory: int


@dataclass(frozen=True)
class Machine:
    """The processors that one process sees."""

    cpu_precision: str
    gpus: Sequence[Gpu]

    @classmethod
    def here(cls, device: str) -> Machine:
        import torch

        from dmharness.training.layers import automatic_precision

        count = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
        found = map(torch.cuda.get_device_properties, range(count))
        gpus = [Gpu(str(each.uuid), each.name, each.total_memory) for each in found]
        return cls(automatic_precision(torch.device("cpu")), gpus)


@dataclass(frozen=True)
class Hardware:
    """What a run trains on. It is chosen once, so that the cache keys and the manifest are true."""

    precision: str
    """What `precision: auto` stands for."""
    gpu: Gpu | None = None
    """A GPU of the model that is used, or None for the CPU."""

    @classmethod
    def among(cls, machines: Sequence[Machine], device: str) -> Hardware:
        """Choose the commonest model of GPU, since models round differently, or else the CPUs."""
        if gpus := {gpu for machine in machines for gpu in machine.gpus}:
            counts = Counter(gpu.name for gpu in gpus)
            return cls("float32", min(gpus, key=lambda g: (-counts[g.name], g.name, g.memory)))
        if device == "cuda":
            raise UserError("The device is cuda, but torch finds no usable GPU. Use auto or cpu.")
        precisions = {machine.cpu_precision for machine in machines}
        return cls(precisions.pop() if len(precisions) == 1 else "float32")

    @property
    def name(self) -> str:
        return f"cuda ({self.gpu.name})" if self.gpu else "cpu"

    def slots_of(self, machine: Machine, most: int, taken: Container[str] = ()) -> dict[str, str]:
        """Return the torch device of each process to start on a machine, by a name for it.

        A GPU is named by its UUID, and is left out if it is `taken` or of another model.
        """
        if self.gpu is None:
            return {f"cpu{number}": "cpu" for number in range(most)}
        usable = [(g.uuid, n) for n, g in enumerate(machine.gpus) if g.name == self.gpu.name]
        return dict([(uuid, f"cuda:{n}") for uuid, n in usable if uuid not in taken][:most])


@dataclass(frozen=True)
class PoolOptions:
    jobs: int | None = None
    device: str = "auto"
    cluster: str | None = None
    time_limit: float | None = None
    in_process: bool = False
    """Whether one job means the calling process. A time limit needs a worker all the same."""

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise UserError(f"unknown device '{self.device}'. {suggest(self.device, DEVICES)}")
        if self.jobs is not None and self.jobs < 1:
            raise UserError(f"jobs must be at least 1, not {self.jobs}.")
        limit = self.time_limit
        if limit is not None and (math.isnan(limit) or not 0 < limit <= LONGEST_TIME_LIMIT):
            raise UserError(f"the time limit must be above 0 s and at most a year, not {limit:g}.")

    def here(self) -> tuple[Hardware, list[str]]:
        """Return this machine's hardware, and the device of each worker."""
        machine = Machine.here(self.device)
        hardware = Hardware.among([machine], self.device)
        devices = hardware.slots_of(machine, len(machine.gpus) or loky.cpu_count()).values()
        return hardware, list(islice(cycle(devices), self.jobs or len(devices)))

    def open(self, payload: Payload, data: Mapping[str, Data], say: Callable[[str], None]) -> Pool:
        """`data` may be filled later, before the first stack is submitted."""
        pickled = cache(lambda name: cloudpickle.dumps(data[name]))
        if self.cluster is not None:
            try:
                from dmharness.execution.cluster import DaskPool
            except ModuleNotFoundError as error:
                raise UserError(
                    f"--cluster needs Dask ({error}). Install dmharness with its extra `cluster`, "
                    "or run: pip install distributed"
                ) from None
            return DaskPool(self, pickle.dumps(payload), pickled, say)
        if self.in_process and self.jobs == 1 and self.time_limit is None:
            return InProcess(self, data)
        return LocalPool(self, pickle.dumps(payload), pickled)


class Pool(ABC):
    options: PoolOptions
    hardware: Hardware
    size: int
    """How many stacks can run at a time. The caller submits no more than that."""

    @abstractmethod
    def submit(self, stack: Stack) -> Future[Any]:
        """Start a stack without waiting for it. Raises Crash if it cannot be sent."""

    @abstractmethod
    def outcomes(self, future: Future[Any]) -> list[Outcome]:
        """Return the outcomes of a stack that has ended, or raise Crash."""

    def ended(self, futures: Sequence[Future[Any]], block: bool) -> set[Future[Any]]:
        """With `block`, wait until a stack has ended or the pool may have grown."""
        return wait(futures, None if block else 0, FIRST_COMPLETED).done

    def has_prepared(self, stack: Stack) -> bool:
        """Say whether the next free worker still holds this stack's folds, split and encoded."""
        return False

    def warm_up(self, stacks: int) -> None:  # noqa: B027
        """Start the workers for this many stacks, which are sure to come."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever still runs."""

    def _job(self, stack: Stack, pickled: Callable[[str], bytes]) -> Job:
        dataset = stack.cell.table.data_key
        try:
            pickled(dataset)
            return Job(cloudpickle.dumps(stack), dataset, self.options.time_limit)
        except Exception as error:
            cause = f"it cannot be sent to a worker ({error}); put it in a file for --add"
            raise Crash(cause) from None


class InProcess(Pool):
    """Trains in the calling process, where a debugger can reach a plugin."""

    def __init__(self, options: PoolOptions, data: Mapping[str, Data]) -> None:
        self.hardware, (self._device,) = options.here()
        self.size, self._data = 1, data

    def submit(self, stack: Stack) -> Future[Any]:
        self._stack = stack
        return Future()

    def ended(self, futures: Sequence[Future[Any]], block: bool) -> set[Future[Any]]:
        # It trains only once the caller has nothing else to do, such as saving the last stack.
        return set(futures) if block else set()

    def outcomes(self, future: Future[Any]) -> list[Outcome]:
        from dmharness.execution.work import perform

        return perform(self._stack, self._data[self._stack.cell.table.data_key], self._device)


class LocalPool(Pool):
    """Trains in worker processes, so that a crash fails only its own stack."""

    def __init__(
        self, options: PoolOptions, payload: bytes, pickled: Callable[[str], bytes]
    ) -> None:
        self.hardware, devices = options.here()
        self.options, self.size, self._pickled = options, len(devices), pickled
        self._idle = [Worker(payload, device, pickled) for device in devices]
        self._busy: dict[Future[Any], Worker] = {}
        self._prepared: dict[Worker, set[str]] = defaultdict(set)

    def warm_up(self, stacks: int) -> None:
        for worker in self._idle[:stacks]:
            worker.start()

    def has_prepared(self, stack: Stack) -> bool:
        return stack.cell.table.name in self._prepared[self._idle[0]]

    def submit(self, stack: Stack) -> Future[Any]:
        future = self._idle[0].submit(self._job(stack, self._pickled))
        worker = self._busy[future] = self._idle.pop(0)
        self._prepared[worker] = {stack.cell.table.name}
        return future

    def outcomes(self, future: Future[Any]) -> list[Outcome]:
        self._idle.insert(0, worker := self._busy.pop(future))
        try:
            return list(pickle.loads(worker.result()))
        except UnusableWorker as error:
            raise UserError(
                f"A new worker cannot be used, because {error}. If code was edited during the "
                "run, start the run again."
            ) from None

    def close(self) -> None:
        for worker in (*self._idle, *self._busy.values()):
            worker.stop()
