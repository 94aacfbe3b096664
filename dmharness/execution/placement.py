"""From a run's options to the executor that they ask for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import loky

from dmharness.contracts.data import Data
from dmharness.errors import UserError
from dmharness.execution.executors import Cargo, Executor, InProcess, LocalWorkers
from dmharness.execution.hardware import Hardware, Machine, check_device
from dmharness.execution.shipment import Shipment

LONGEST_TIME_LIMIT = 365 * 24 * 3600


@dataclass(frozen=True)
class Placement:
    jobs: int | None = None
    device: str = "auto"
    cluster: str | None = None
    time_limit: float | None = None
    in_process: bool = False
    """Whether one job means the calling process. A time limit needs a worker all the same."""

    def __post_init__(self) -> None:
        check_device(self.device)
        if self.jobs is not None and self.jobs < 1:
            raise UserError(f"jobs must be at least 1, not {self.jobs}.")
        limit = self.time_limit
        if limit is not None and (math.isnan(limit) or not 0 < limit <= LONGEST_TIME_LIMIT):
            raise UserError(f"the time limit must be above 0 s and at most a year, not {limit:g}.")

    def here(self) -> tuple[Hardware, list[str]]:
        """This machine's hardware, and the device of each worker."""
        machine = Machine.here(self.device)
        hardware = Hardware.among([machine], self.device)
        devices = list(hardware.cards_of(machine).values()) or ["cpu"] * loky.cpu_count()
        return hardware, list(islice(cycle(devices), self.jobs or len(devices)))

    def executor(
        self, shipment: Shipment, data: Mapping[str, Data], say: Callable[[str], None]
    ) -> Executor:
        cargo = Cargo(shipment, data, self.time_limit)
        if self.cluster is not None:
            try:
                from dmharness.execution.cluster import Cluster
            except ModuleNotFoundError as error:
                raise UserError(
                    f"--cluster needs Dask ({error}). Install dmharness with its extra `cluster`, "
                    "or run: pip install distributed"
                ) from None
            return Cluster(self.cluster, self.device, self.jobs, cargo, say)
        hardware, devices = self.here()
        if self.in_process and self.jobs == 1 and self.time_limit is None:
            return InProcess(hardware, devices[0], data)
        return LocalWorkers(hardware, devices, cargo)
