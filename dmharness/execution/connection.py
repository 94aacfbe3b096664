"""A Dask client that raises UserError, and does not hang, when its scheduler is gone."""

import asyncio
import logging
import queue
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeAlias

from distributed import Client, Future

from dmharness.errors import UserError

Pending: TypeAlias = "Future[Any]"
CONNECT_SECONDS = 4
ANSWER_SECONDS = 30
"""A scheduler that is busy with a large dataset can be slow to answer."""
FETCH_SECONDS = 300


class _Client(Client):
    def start(self, **options: Any) -> None:
        """Dask's own timeout does not cover a port that accepts a connection and says nothing."""
        super().start(callback_timeout=CONNECT_SECONDS + 1, **options)  # type: ignore[no-untyped-call]


class Connection:
    def __init__(self, address: str) -> None:
        self.address, self._run, self._numbers = address, uuid.uuid4().hex[:12], count()
        self._shared: dict[str, Pending] = {}
        self._ended: queue.SimpleQueue[Pending] = queue.SimpleQueue()
        if not address.strip():  # Dask would start a cluster of its own
            raise UserError("--cluster needs the address of a scheduler, such as tcp://HOST:8786.")
        # It logs a traceback for each failure that is reported here in a sentence.
        self._log = logging.getLogger("distributed.client")
        self._log.addFilter(_silence)
        connect: Any = _Client  # its methods have no types
        try:
            # Versions that matter to results are compared for each worker.
            with warnings.catch_warnings(action="ignore"):
                self._client = connect(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            self._log.removeFilter(_silence)
            raise UserError(
                f"Cannot reach a Dask scheduler at {address} ({error}). "
                "Check the address, or start one: dask scheduler"
            ) from None

    def new_key(self, kind: str) -> str:
        return f"dmharness-{kind}-{self._run}-{next(self._numbers)}"

    def workers(self) -> dict[str, int]:
        """The threads of each, by its address."""
        with self._talking():
            return dict(self._client.nthreads(callback_timeout=ANSWER_SECONDS))

    def shared(self, name: str, data: Mapping[str, bytes]) -> Pending:
        """Uploaded once. As a task, unlike scattered data, it outlives the worker that holds it."""
        if name not in self._shared:
            with self._talking(), warnings.catch_warnings(action="ignore"):
                # Given a preferred worker, Dask would not run it again after losing them all.
                key = self.new_key("data")
                self._shared[name] = self._client.submit(bytes, data[name], key=key)
        return self._shared[name]

    def submit(
        self, worker: str, key: str, task: Callable[..., object], *values: object
    ) -> Pending:
        with self._talking():
            future: Pending = self._client.submit(task, *values, key=key, workers=[worker])
            future.add_done_callback(self._ended.put)  # type: ignore[no-untyped-call]
        return future

    def results(self, patience: float) -> list[tuple[Pending, object]]:
        """Each task that has ended, with its value or its exception."""
        ended: list[Pending] = []
        with suppress(queue.Empty):
            while True:
                ended.append(self._ended.get(timeout=0 if ended else patience))
        if not ended:
            return []
        with self._talking():
            values = self._client.sync(_values, ended, callback_timeout=FETCH_SECONDS)
        return list(zip(ended, values, strict=True))

    def cancel(self, futures: Sequence[Pending]) -> None:
        with self._talking():
            self._client.cancel(futures, force=True)

    def close(self) -> None:
        with suppress(Exception):
            self._client.close(timeout=CONNECT_SECONDS)
        self._log.removeFilter(_silence)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        lost = UserError(
            f"Lost the Dask scheduler at {self.address}. Finished runs are saved: with a "
            "scheduler there, or without --cluster, the same command goes on from here."
        )
        if self._client.status != "running":
            raise lost
        try:
            yield
        except Exception as error:
            raise lost from error
        if self._client.status != "running":
            raise lost


async def _values(futures: Sequence[Pending]) -> list[object]:
    """Side by side. A result whose worker has just died would otherwise be awaited for ever."""

    async def value(future: Pending) -> object:
        fetching = asyncio.ensure_future(future)
        while not fetching.done() and future.status in ("finished", "error", "cancelled"):
            await asyncio.wait([fetching], timeout=0.2)
        if not fetching.done():
            fetching.cancel()
            return ConnectionError("its result was lost")
        return await fetching

    return await asyncio.gather(*map(value, futures), return_exceptions=True)


def _silence(record: logging.LogRecord) -> bool:
    return False
