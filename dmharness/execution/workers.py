"""Where stacks run: a worker process for each core, or for each GPU."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

import loky
import torch
from threadpoolctl import threadpool_limits

from dmharness.added import AddedFile
from dmharness.contracts.data import Data
from dmharness.errors import UserError, suggest
from dmharness.execution.work import Outcome, Stack, failed, run_stack

DEVICES = ("auto", "cpu", "cuda")
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Otherwise glibc hands each step's activations back to the kernel, only to fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}

_worker_data: dict[str, Data] = {}


def worker_devices(device: str, jobs: int | None) -> list[torch.device]:
    """The device of each worker."""
    if device not in DEVICES:
        raise UserError(f"unknown device '{device}'. {suggest(device, DEVICES)}")
    if jobs is not None and jobs < 1:
        raise UserError(f"jobs must be at least 1, not {jobs}.")
    cards = 0 if device == "cpu" else torch.cuda.device_count()
    if cards and torch.cuda.is_available():
        return [torch.device("cuda", worker % cards) for worker in range(jobs or cards)]
    if device == "cuda":
        raise UserError("the device is cuda, but torch finds no usable GPU. Use auto or cpu.")
    return [torch.device("cpu")] * (jobs or loky.cpu_count())


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """On one thread: more would round differently, so results would depend on `--jobs`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # Adam's moments for a dead unit decay into denormal numbers, which CPUs handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with threadpool_limits(1), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _run(stack: Stack, device: torch.device, data: Data | None = None) -> list[Outcome]:
    with working_on(device):
        return run_stack(stack, data or _worker_data[stack.cell.table.dataset.name], device)


def _receive(data: Mapping[str, Data], files: Sequence[AddedFile]) -> None:
    _worker_data.update(data)
    for file in files:
        file.execute()


def _start_worker(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Ctrl-C reaches the whole process group; the parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


class Workers:
    """Each worker is a pool of one process, so that a crash takes only its own stack."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        data: Mapping[str, Data],
        files: Sequence[AddedFile],
        *,
        in_process: bool,
    ) -> None:
        """With `in_process`, the one worker is this process, where a debugger reaches a plugin."""
        self._devices, self._data, self._files = devices, data, files
        self._in_process = in_process
        self._pools: dict[int, Any] = {}
        self._busy: dict[Future[list[Outcome]], tuple[int, Stack]] = {}

    @property
    def idle(self) -> list[int]:
        return sorted(set(range(len(self._devices))) - {slot for slot, _ in self._busy.values()})

    def start(self, stack: Stack) -> None:
        slot = self.idle[0]
        future: Future[list[Outcome]]
        if self._in_process:
            future = Future()
            data = self._data[stack.cell.table.dataset.name]
            future.set_result(_run(stack, self._devices[slot], data))
        else:
            if slot not in self._pools:
                self._pools[slot] = loky.ProcessPoolExecutor(
                    1, initializer=_start_worker, initargs=(os.getpid(),), env=_ENVIRONMENT
                )
                # As an argument of the initializer, the data would block this process until the
                # worker had imported torch, and workers would start one after another.
                self._pools[slot].submit(_receive, self._data, self._files)
            future = self._pools[slot].submit(_run, stack, self._devices[slot])
        self._busy[future] = slot, stack

    def next_finished(self) -> tuple[Stack, list[Outcome]]:
        future = wait(self._busy, return_when=FIRST_COMPLETED).done.pop()
        slot, stack = self._busy.pop(future)
        error = future.exception()
        outcomes = future.result() if error is None else failed(stack, error)
        # An error can leave a process unusable, as a failed assertion on a GPU does.
        if outcomes[0].log and not self._in_process:
            self._pools.pop(slot).shutdown(kill_workers=True)
        return stack, outcomes

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)
