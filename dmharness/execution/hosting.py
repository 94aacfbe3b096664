"""A run inside a Dask worker. Its threads only drive worker processes, as local threads do.

A stack needs a process to itself, for the global generators, the time limit and its crashes. This
module does not import torch, so the scheduler and the Dask workers stay small.
"""

import threading
import time
from collections import defaultdict
from typing import Any

from distributed import get_worker

from dmharness.execution.process import Crash, Job, Unfit, WorkerProcess

LEASE_CHECK_SECONDS = 0.5


class _Session:
    def __init__(self, code: bytes) -> None:
        self.data: dict[str, bytes] = {}
        self.processes: dict[int, WorkerProcess] = defaultdict(lambda: self._process(code))
        self.closed = False

    def _process(self, code: bytes) -> WorkerProcess:
        if self.closed:
            raise Unfit("the run has ended")
        return WorkerProcess(code, self.data)


_sessions: dict[str, _Session] = {}


def join(lease: str, code: bytes, device: str) -> bytes:
    """The pickled Machine. `lease` is this task's key: the session lasts while Dask holds that,
    which is until the coordinator releases it or dies."""
    if lease not in _sessions:
        _sessions[lease] = _Session(code)
        threading.Thread(target=_expire, args=(get_worker(), lease), daemon=True).start()
    return _sessions[lease].processes[0].describe(device)


def train(lease: str, slot: int, job: Job, device: str, data: bytes | None) -> bytes | Crash:
    session = _sessions[lease]
    if data is not None:
        session.data[job.dataset] = data
    result = session.processes[slot].run(job, device)
    if isinstance(result, Crash) and result.from_outside:
        # If the machine is being taken away, this Dask worker will be gone before a second result.
        result = session.processes[slot].run(job, device)
    return result


def _expire(worker: Any, lease: str) -> None:
    while lease in worker.state.tasks and worker.status.name not in ("closing", "closed"):
        time.sleep(LEASE_CHECK_SECONDS)
    session = _sessions.pop(lease)
    session.closed = True
    for process in list(session.processes.values()):
        process.close()
