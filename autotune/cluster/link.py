"""Sends requests to chosen workers through a Dask scheduler, and notices lost workers."""

import asyncio
import operator
import os
import pkgutil
from collections.abc import Coroutine
from concurrent import futures
from typing import Any

import dask
from dask.task_spec import Task
from distributed import Client, KilledWorker

from autotune.cluster import wire
from autotune.measure import channel
from tensorsched.errors import Error

CENSUS_SECONDS = 0.25
# Dask warns about large tasks. A model's weights are large, but a worker gets them only once.
_NO_SIZE_WARNING = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


class Link:
    """Its waiting is done on the Dask client's own thread, so that no call here blocks."""

    def __init__(self, cluster: object) -> None:
        self._owned = isinstance(cluster, str)
        self._client: Any = _client_for(cluster)
        self.address: str = self._client.scheduler.address
        self.workers: frozenset[str] = frozenset()
        try:
            self._start(self._count()).result()
        except OSError as error:
            raise self._loss(error) from None
        self._census = self._start(self._keep_counting())

    def ask(self, worker: str, request: str, **arguments: object) -> futures.Future[Any]:
        """The answer, or `Lost`, or an `Error` that says what is wrong with the worker."""
        return self._start(self._ask(worker, request, channel.pack([request, arguments])))

    def check(self) -> None:
        if self._census.done() or self._client.status in ("closing", "closed"):
            raise self._loss("its connection has closed")

    def close(self) -> None:
        self._census.cancel()
        if self._owned:
            self._client.close()

    def _loss(self, why: object) -> Error:
        return Error(
            f"lost the Dask scheduler at {self.address}: {why}. Finished trials are in the log; "
            "start the scheduler and run again to go on."
        )

    def _start(self, work: Coroutine[Any, Any, Any]) -> futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

    async def _count(self) -> None:
        self.workers = frozenset(await self._client.nthreads(asynchronous=True))

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(CENSUS_SECONDS)
            await self._count()

    async def _ask(self, worker: str, request: str, message: bytes) -> Any:
        try:
            reply = await self._run(worker, f"tensorsched-{request}-{os.urandom(8).hex()}", message)
        except (wire.Lost, KilledWorker, futures.CancelledError):
            raise wire.Lost from None
        except ImportError as error:
            raise Error(f"{error}. Install {wire.release()} there.") from None
        except Exception as error:  # Whatever a worker's installation raises comes back here.
            if self._client.status != "running":
                raise wire.Lost from None
            raise Error(f"{type(error).__name__}: {error}") from error
        if isinstance(reply, str):
            raise Error(
                f"it has {reply}, and this process has {wire.release()}. "
                "Install the same version on both."
            )
        status, answer = channel.unpack(reply)
        if status != "ok":
            raise wire.Lost if status == "lost" else Error(answer)
        return answer

    async def _run(self, worker: str, key: str, message: bytes) -> Any:
        # The scheduler unpickles every task. Ours is named by a string, so that only the workers
        # need this package.
        entry = Task(None, pkgutil.resolve_name, wire.ENTRY)
        place = {"key": key, "workers": [worker], "fifo_timeout": "0 ms"}
        with dask.config.set(_NO_SIZE_WARNING):
            task = self._client.submit(operator.call, entry, wire.release(), message, **place)
        # The fetch must not be cancelled, since Dask shares it among all that wait. Releasing the
        # task ends it.
        fetch = asyncio.ensure_future(self._client.gather(task, asynchronous=True))
        fetch.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            while not (await asyncio.wait([fetch], timeout=CENSUS_SECONDS))[0]:
                if worker not in self.workers:  # Dask would wait for it to come back.
                    raise wire.Lost
            if fetch.cancelled():
                raise wire.Lost
            return fetch.result()
        finally:
            task.release()


def _client_for(cluster: object) -> Any:
    if isinstance(cluster, Client):
        if cluster.asynchronous or cluster.status != "running":
            state = "asynchronous" if cluster.asynchronous else cluster.status
            raise Error(f"the Dask client is {state}. Give a running, blocking one, or an address.")
        return cluster
    if not isinstance(cluster, str) or not cluster.strip():
        raise Error(
            f'cluster is {cluster!r}. Give a scheduler\'s address, such as "tcp://host:8786", or a '
            "distributed.Client."
        )
    try:
        return Client(cluster, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise Error(
            f"cannot reach a Dask scheduler at {cluster!r}: {error}. Give the address that "
            '`dask scheduler` prints, such as "tcp://host:8786".'
        ) from None
