"""A worker process, as its parent sees it. Nothing here imports torch or looks into a stack.

Pools such as loky's would not do: they cannot start inside a Dask worker, which is a daemon, and
they lose what a process says as it crashes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dmharness.errors import UserError

REPLY = b"\0"
"""Opens a reply. Anything else on the pipe is faulthandler's account of a crash."""
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Otherwise glibc hands each step's activations back to the kernel, only to fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# Ctrl-C reaches the whole process group; the parent alone answers it.
_PROGRAM = """import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from dmharness.execution.serving import serve; serve({parent})"""


class Unfit(UserError):
    """A worker cannot take part in this run."""


@dataclass(frozen=True)
class Job:
    stack: bytes
    dataset: str
    time_limit: float | None


@dataclass(frozen=True)
class Crash:
    summary: str
    log: str
    from_outside: bool = False


@dataclass(frozen=True)
class Reply:
    content: bytes = b""
    refusal: str = ""
    spent: bool = False
    """An error can leave a process unusable, as a failed assertion on a GPU does."""


class WorkerProcess:
    """Starts when it is needed, and again after a crash. One thread at a time drives it.

    That thread must outlast it: on Linux, the process dies with the thread that started it.
    """

    def __init__(self, shipment: bytes, data: Mapping[str, bytes]) -> None:
        self._shipment, self._data = shipment, data
        self._process: subprocess.Popen[bytes] | None = None
        self._has_code, self._has_data = False, set[str]()
        self._closed, self._lock = False, threading.Lock()

    def launch(self) -> "subprocess.Popen[bytes]":
        """Returns at once, while the process goes on to import its libraries."""
        with self._lock:
            if self._closed:
                raise Unfit("the run has ended")
            if self._process is None or self._process.poll() is not None:
                self._end()
                path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM.format(parent=os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
                )
            return self._process

    def describe(self, device: str) -> bytes:
        """The pickled Machine. Raises Unfit if the process cannot run this run's code."""
        return _required(self._ask(self._ready(), "describe", device))

    def run(self, job: Job, device: str) -> bytes | Crash:
        """The pickled outcomes. A dataset is sent with the first job that needs it."""
        process = self._ready()
        data = None if job.dataset in self._has_data else self._data[job.dataset]
        self._has_data.add(job.dataset)
        reply = self._ask(process, "train", job, device, data)
        if isinstance(reply, Crash) or reply.spent:
            with self._lock:
                self._end()
        if isinstance(reply, Reply):
            return reply.content
        if reply.log.startswith("Timeout (") and job.time_limit:
            return Crash(f"it passed the time limit of {job.time_limit:g} s", reply.log)
        return reply

    def close(self) -> None:
        """From any thread. A job in progress ends as a crash."""
        with self._lock:
            self._closed = True
            self._end()

    def _ready(self) -> "subprocess.Popen[bytes]":
        process = self.launch()
        if not self._has_code:
            _required(self._ask(process, "install", self._shipment))
            self._has_code = True
        return process

    def _end(self) -> None:
        if (process := self._process) is not None:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()
        self._process, self._has_code, self._has_data = None, False, set()

    def _ask(self, process: "subprocess.Popen[bytes]", *request: Any) -> Reply | Crash:
        assert process.stdin is not None
        assert process.stdout is not None
        account = b""
        with suppress(OSError, ValueError):  # it has died, and may have said why
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
        with suppress(EOFError, ValueError, pickle.UnpicklingError):
            if (first := process.stdout.read(1)) == REPLY:
                reply: Reply = pickle.load(process.stdout)
                return reply
            account = first + process.stdout.read()
        return _crash(process.wait(), account.decode(errors="replace"))


def _required(reply: Reply | Crash) -> bytes:
    if isinstance(reply, Crash):
        raise Unfit(f"it could not start: {reply.summary}\n{reply.log}".strip())
    if reply.refusal:
        raise Unfit(reply.refusal)
    return reply.content


def _crash(status: int, account: str) -> Crash:
    if status >= 0:
        return Crash(f"its worker exited with status {status}", account)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    cause = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return Crash(f"its worker was killed by {name}{cause}", account, name in ("SIGKILL", "SIGTERM"))
