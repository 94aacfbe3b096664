"""Stacks on a Dask cluster. The coordinator names the worker of each, so that none trains before
its code has been checked, and each is sent a dataset once."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dmharness.errors import UserError
from dmharness.execution import hosting
from dmharness.execution.connection import Connection, Pending
from dmharness.execution.executors import Cargo, Done, Executor, unpacked
from dmharness.execution.hardware import Hardware, Machine
from dmharness.execution.process import Crash, Job, Unfit
from dmharness.execution.work import Stack

POLL_SECONDS = 1.0
FIRST_WORKER_SECONDS = 8.0
NEXT_WORKER_SECONDS = 120.0
"""How long a run that has lost every worker waits for another."""
MOST_LOSSES = 3


@dataclass(eq=False)
class _Host:
    """A Dask worker."""

    address: str
    threads: int
    lease: Pending
    machine: Machine | None = None
    refusal: str = ""
    devices: list[str] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)
    idle: list[int] = field(default_factory=list)
    datasets: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Item:
    stack: Stack
    job: Job
    started: float = 0.0
    losses: int = 0
    """Dask workers that died under it."""


class Cluster(Executor):
    def __init__(
        self, address: str, device: str, most: int | None, cargo: Cargo, say: Callable[[str], None]
    ) -> None:
        """Raises UserError unless the scheduler answers and every present worker is fit."""
        self._device, self._most, self._cargo, self._say = device, most, cargo, say
        self._hosts: dict[str, _Host] = {}
        self._waiting: list[_Item] = []
        self._running: dict[Pending, tuple[_Item, _Host, int]] = {}
        self._done: list[Done] = []
        self._polled, self._last_staffed = 0.0, time.monotonic()
        self._dask = Connection(address)
        try:
            self._meet_first_workers()
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        slots = sum(len(host.devices) for host in self._hosts.values())
        return min(slots, self._most or slots)

    @property
    def has_room(self) -> bool:
        return len(self._running) + len(self._waiting) < self.size

    def start(self, stack: Stack) -> None:
        if isinstance(job := self._cargo.job(stack), Crash):
            self._done.append(unpacked(stack, job, time.perf_counter()))
        else:
            self._waiting.append(_Item(stack, job))
            self._dispatch()

    def finished(self, block: bool) -> list[Done]:
        for future, result in self._dask.results(POLL_SECONDS if block and not self._done else 0):
            if future in self._running:
                self._collect(future, result)
            elif host := self._greeted(future, result):
                self._admit(host)
        if time.monotonic() - self._polled > POLL_SECONDS:
            self._poll()
            self._staff()
        self._dispatch()
        done, self._done = self._done, []
        return done

    def close(self) -> None:
        self._dask.close()

    def _meet_first_workers(self) -> None:
        address, deadline = self._dask.address, time.monotonic() + FIRST_WORKER_SECONDS
        self._poll()
        while not self._hosts or any(not (h.machine or h.refusal) for h in self._hosts.values()):
            if not self._hosts and time.monotonic() > deadline:
                raise UserError(f"{address} has no workers. Start one: dask worker {address}")
            for future, result in self._dask.results(POLL_SECONDS / 4):
                self._greeted(future, result)
            self._poll()
        if unfit := [f"{h.address}: {h.refusal}" for h in self._hosts.values() if h.refusal]:
            advice = (
                "Nothing was trained. Install the same on every machine, or stop these workers:"
            )
            raise UserError("\n".join([f"Some workers cannot be used. {advice}", *unfit]))
        machines = [host.machine for host in self._hosts.values() if host.machine]
        self.hardware = Hardware.among(machines, self._device)
        for host in self._hosts.values():
            self._admit(host)

    def _poll(self) -> None:
        self._polled, threads = time.monotonic(), self._dask.workers()
        for address in set(self._hosts) - set(threads):
            self._lose(self._hosts[address], "it has left the cluster")
        for address in sorted(set(threads) - set(self._hosts)):
            key = self._dask.new_key("join")
            arguments = key, self._cargo.code, self._device
            lease = self._dask.submit(address, key, hosting.join, *arguments)
            self._hosts[address] = _Host(address, threads[address], lease)

    def _greeted(self, lease: Pending, result: object) -> _Host | None:
        host = next((host for host in self._hosts.values() if host.lease is lease), None)
        if host and isinstance(result, bytes):
            host.machine = pickle.loads(result)
        elif host and isinstance(result, Unfit):
            host.refusal = str(result)
        elif host and host.address in self._dask.workers():
            host.refusal = f"it, or the scheduler, cannot run this dmharness: {result!r}"
        return host

    def _admit(self, host: _Host) -> None:
        """A process for each of its threads, or for each GPU that no other worker has taken."""
        if host.machine is not None:
            host.devices = ["cpu"] * host.threads
            if self.hardware.card:
                taken = {card for other in self._hosts.values() for card in other.cards}
                cards = self.hardware.cards_of(host.machine)
                host.cards = [card for card in cards if card not in taken][: host.threads]
                host.devices = [cards[card] for card in host.cards]
            host.idle = list(reversed(range(len(host.devices))))
        if not host.devices:
            cause = host.refusal or f"it has no free {self.hardware.name}"
            self._say(f"The worker {host.address} is left out: {cause}.")

    def _staff(self) -> None:
        if self.size:
            self._last_staffed = time.monotonic()
        elif time.monotonic() - self._last_staffed > NEXT_WORKER_SECONDS:
            raise UserError(
                f"{self._dask.address} has had no usable worker for {NEXT_WORKER_SECONDS:g} s. "
                "Finished runs are saved: the same command goes on from here."
            )

    def _dispatch(self) -> None:
        for item in list(self._waiting):
            # Suspects are kept apart, so that only the one that kills workers goes on losing them.
            barred = [h for other, h, _ in self._running.values() if item.losses and other.losses]
            hosts = [host for host in self._hosts.values() if host.idle and host not in barred]
            if not hosts:
                continue
            dataset = item.job.dataset
            host = max(hosts, key=lambda each: (dataset in each.datasets, len(each.idle)))
            data = None if dataset in host.datasets else self._dask.shared(dataset, self._cargo)
            slot, item.started = host.idle.pop(), time.perf_counter()
            arguments = host.lease.key, slot, item.job, host.devices[slot], data
            key = self._dask.new_key("train")
            future = self._dask.submit(host.address, key, hosting.train, *arguments)
            self._running[future] = item, host, slot
            self._waiting.remove(item)

    def _collect(self, future: Pending, result: object) -> None:
        item, host, slot = self._running[future]
        if not isinstance(result, bytes | Crash):
            self._lose(host, str(result) if isinstance(result, Unfit) else repr(result))
            return
        del self._running[future]
        host.idle.append(slot)
        host.datasets.add(item.job.dataset)
        self._done.append(unpacked(item.stack, result, item.started))

    def _lose(self, host: _Host, cause: str) -> None:
        """If it is still there, the next poll checks it afresh."""
        del self._hosts[host.address]
        lost = [future for future, (_, where, _) in self._running.items() if where is host]
        self._dask.cancel([host.lease, *lost])
        if host.devices:
            self._say(f"Lost the worker {host.address}: {cause}. Its stacks will run again.")
        for item, _, _ in map(self._running.pop, lost):
            item.losses += 1
            if item.losses < MOST_LOSSES:
                self._waiting.append(item)
            else:
                log = f"The last was {host.address}: {cause}. Its own log may say more."
                crash = Crash(f"{item.losses} Dask workers died while they ran it", log)
                self._done.append(unpacked(item.stack, crash, item.started))
        if host.cards:
            for spare in self._hosts.values():
                if spare.machine and not spare.devices:
                    self._admit(spare)
