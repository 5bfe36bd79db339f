"""An engine that communicates through the ps tasks of a TensorFlow cluster, without MPI."""

import collections
import contextlib
import pickle
import socket
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from ..compat.sessions import is_running_session_closed
from ..diagnostics.log import format_ranks
from ..distributed.engine import Engine
from ..distributed.errors import RankMismatchError

v1 = tf.compat.v1
_Ops = TypeVar("_Ops")

_POLL_SECONDS = 0.5
_MAX_FAILED_POLLS = 10
_NEVER_STALE = 2**62
_EXIT_MESSAGE = None


class _ServerSession:
    """A session on one ps task. It runs there, so it needs none of the worker's threads."""

    def __init__(self, task: int, address: str) -> None:
        self.address = address
        self._device = f"/job:ps/task:{task}/device:CPU:0"
        self._graph = tf.Graph()
        config = v1.ConfigProto(device_filters=[f"/job:ps/task:{task}"])
        self.session = v1.Session(f"grpc://{address}", self._graph, config)

    def build_ops(self, create_ops: Callable[[], _Ops]) -> _Ops:
        with self._graph.as_default(), tf.device(self._device):
            return create_ops()


def _create_queues(name: str, dtype: tf.DType, count: int) -> list[tf.queue.FIFOQueue]:
    return [tf.queue.FIFOQueue(-1, dtype, shared_name=f"{name}_{rank}") for rank in range(count)]


class ParameterServerEngine(Engine):
    name = "parameter server"

    def __init__(self, server: tf.distribute.Server) -> None:
        cluster = tf.train.ClusterSpec(server.server_def.cluster)
        if server.server_def.job_name != "worker" or set(cluster.jobs) != {"ps", "worker"}:
            raise ValueError(
                "init(server=...) takes the server of a 'worker' task, in a cluster of 'ps' and "
                f"'worker' jobs; got a {server.server_def.job_name!r} task among {cluster.jobs}. "
                "A ps task only calls server.join()."
            )
        self._addresses = cluster.job_tasks("worker")
        hosts = [address.rpartition(":")[0] for address in self._addresses]
        super().__init__(server.server_def.task_index, hosts)
        self._server_sessions = [
            _ServerSession(*task) for task in enumerate(cluster.job_tasks("ps"))
        ]
        self._threads = futures.ThreadPoolExecutor(len(self._server_sessions))
        self._inboxes: list[collections.deque[Any]] = [collections.deque() for _ in hosts]
        self._sums: dict[np.dtype, list[tuple[tf.Tensor, tf.Tensor]]] = {}
        self._is_closed = False
        self._envelope, self._send_op, self._receive_op = self._server_sessions[0].build_ops(
            self._build_message_ops
        )
        # The ps tasks may have served another job, so this job tags its messages with an ID.
        self._job_id = ""
        self._job_id = self.allgather_bytes(uuid.uuid4().hex.encode(), "start-up")[0].decode()

    def _build_message_ops(self) -> tuple[tf.Tensor, tf.Operation, tf.Tensor]:
        envelope, queues = (
            v1.placeholder(tf.string, ()),
            _create_queues("hvd_accum_mail", tf.string, self.size),
        )
        own_queue = queues.pop(self.rank)
        return (
            envelope,
            tf.group([queue.enqueue(envelope) for queue in queues]),
            own_queue.dequeue(),
        )

    def _build_sum(self, dtype: np.dtype) -> tuple[tf.Tensor, tf.Tensor]:
        name, kind = f"hvd_accum_{self._job_id}_{dtype.name}", tf.as_dtype(dtype)
        term, results = v1.placeholder(kind), _create_queues(name, kind, self.size)
        accumulator = v1.ConditionalAccumulator(kind, shared_name=name, reduction_type="SUM")
        with tf.control_dependencies([accumulator.apply_grad(term, _NEVER_STALE)]):
            if self.rank != 0:
                return term, results[self.rank].dequeue()
            total = accumulator.take_grad(self.size)  # blocks until every worker has added
        with tf.control_dependencies([queue.enqueue(total) for queue in results[1:]]):
            return term, tf.identity(total)

    def allgather_bytes(self, message: bytes, purpose: str) -> list[bytes]:
        session, inboxes = self._server_sessions[0].session, self._inboxes
        inboxes[self.rank].append(message)

        def find_missing_ranks() -> list[int]:
            return [rank for rank, inbox in enumerate(inboxes) if not inbox]

        def send_and_receive() -> None:
            session.run(
                self._send_op, {self._envelope: pickle.dumps((self._job_id, self.rank, message))}
            )
            while find_missing_ranks() and not any(
                inbox and inbox[0] is _EXIT_MESSAGE for inbox in inboxes
            ):
                job, sender, content = pickle.loads(session.run(self._receive_op))
                # During start-up, a peer that has sent a message may already use the job ID.
                if job == self._job_id or (not self._job_id and inboxes[sender]):
                    inboxes[sender].append(content)

        self._run_tasks([send_and_receive], purpose, find_missing_ranks)
        if exited_ranks := [
            rank for rank, inbox in enumerate(inboxes) if inbox and inbox[0] is _EXIT_MESSAGE
        ]:
            self.abort(
                f"{format_ranks(exited_ranks)} exited while rank {self.rank} was in {purpose}"
            )
        return [inbox.popleft() for inbox in inboxes]

    def allreduce(self, flat: np.ndarray, op: str = "sum") -> None:
        if op != "sum" or flat.dtype.kind != "f" or flat.size < len(self._server_sessions):
            return super().allreduce(flat, op)
        if flat.dtype not in self._sums:
            self._sums[flat.dtype] = [
                s.build_ops(lambda: self._build_sum(flat.dtype)) for s in self._server_sessions
            ]

        def make_sum_task(
            server_session: _ServerSession, ops: Sequence[tf.Tensor], chunk: np.ndarray
        ) -> Callable[[], None]:
            return lambda: np.copyto(chunk, server_session.session.run(ops[1], {ops[0]: chunk}))

        chunks = np.array_split(flat, len(self._server_sessions))
        peers = [rank for rank in range(self.size) if rank != self.rank]
        tasks = list(map(make_sum_task, self._server_sessions, self._sums[flat.dtype], chunks))
        self._run_tasks(tasks, "a transfer", lambda: peers)

    def _run_tasks(
        self,
        tasks: Sequence[Callable[[], None]],
        purpose: str,
        find_missing_ranks: Callable[[], Collection[int]],
    ) -> None:
        """Run the blocking `tasks`, and detect a closed session or an unreachable worker."""
        if self._is_closed:
            raise RankMismatchError(
                "A session was closed during a collective, which ended this job."
            )
        running = [self._threads.submit(task) for task in tasks]
        monitor, failed_polls = self.create_stall_monitor(purpose), collections.Counter[int]()
        while futures.wait(running, _POLL_SECONDS).not_done:
            if is_running_session_closed():
                self._is_closed = True
                for server_session in self._server_sessions:
                    server_session.session.close()
                raise RankMismatchError(f"The session was closed while it waited in {purpose}.")
            monitor.check_stall(find_missing_ranks())
            for rank in find_missing_ranks() if self._job_id else ():
                failed_polls[rank] = (
                    0 if _is_reachable(self._addresses[rank]) else failed_polls[rank] + 1
                )
                if failed_polls[rank] >= _MAX_FAILED_POLLS:
                    self.abort(
                        f"rank {rank} became unreachable while rank {self.rank} is in {purpose}"
                    )
        for task in running:
            task.result()

    def shutdown(self, message: bytes) -> list[bytes]:
        envelope = pickle.dumps((self._job_id, self.rank, _EXIT_MESSAGE))
        if not self._is_closed and _is_reachable(self._server_sessions[0].address):
            with contextlib.suppress(tf.errors.OpError):  # the ps may be stopping too
                self._server_sessions[0].session.run(self._send_op, {self._envelope: envelope})
        for server_session in self._server_sessions:
            server_session.session.close()
        return [message]


def _is_reachable(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _POLL_SECONDS).close()
    except OSError:
        return False
    return True
