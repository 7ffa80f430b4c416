"""Implements PyTorch's `Backend` interface. Each call is one call into the extension module."""

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import Communicator, Error
from .._native import TorchCalls
from . import NAME, rendezvous
from .future_errors import report_raised_errors
from .monitored_barrier import run_monitored_barrier
from .named_group import NamedGroup, may_replace_group
from .sparse import all_reduce_sparse
from .work import Work, forward_status_methods, make_work

Tensors = list[Tensor]
# Any of PyTorch's option classes, whose stubs lack most of their fields.
Options = Any

# The communicator of the default process group, if that group uses this backend.
_world: Communicator | None = None


def create_backend(group: c10d._DistributedBackendOptions, _options: object) -> "Backend | NamedGroup":
    """Creates a subgroup of the default group's job, or a new job if there is no such Ringleader job."""
    global _world
    ranks, timeout = group.global_ranks_in_group, group.timeout.total_seconds()
    if ranks and _world is not None:
        comm = _world.group(group.group_id, ranks)
        assert comm is not None, "PyTorch creates a backend only on ranks in the group"
    else:
        comm = rendezvous.join_job(group.store, group.group_rank, group.group_size, timeout, not ranks)
        _world = None if ranks else comm
    backend = Backend(comm, group.timeout)
    return NamedGroup(group, backend) if may_replace_group(sys._getframe(1)) else backend


class Backend(c10d.Backend):
    supports_splitting = True

    def __init__(self, comm: Communicator, timeout: timedelta) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm, self._calls = comm, TorchCalls(comm, all_reduce_sparse)
        self._options = c10d.Backend.Options(NAME, timeout)
        self.set_timeout(timeout)
        forward_status_methods()

    def allreduce(self, tensors: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_reduce(tensors, opts))

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_reduce_coalesced(tensors, opts))

    def reduce(self, tensors: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_reduce(tensors, opts))

    def broadcast(self, tensors: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_broadcast(tensors, opts))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_gather(outputs, inputs, opts))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_gather_coalesced(outputs, inputs, opts))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_gather_pairs([output], [input], opts))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_gather_pairs(outputs, inputs, opts))

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_gather(outputs, inputs, opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work | None:
        return make_work(self._calls.run_gather_single(output, input, opts))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work | None:
        return make_work(self._calls.run_scatter(outputs, inputs, opts))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work | None:
        return make_work(self._calls.run_reduce_scatter(outputs, inputs, opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work | None:
        return make_work(self._calls.run_reduce_scatter_pairs([output], [input], opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options
    ) -> Work | None:
        return make_work(self._calls.run_reduce_scatter_pairs(outputs, inputs, opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work | None:
        return make_work(self._calls.run_all_to_all(outputs, inputs, opts))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options
    ) -> Work | None:
        return make_work(self._calls.run_all_to_all_single(output, input, output_rows, input_rows, opts))

    def barrier(self, opts: Options) -> Work | None:
        return make_work(self._calls.run_barrier(opts))

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        timeout = opts.timeout if opts.timeout >= timedelta(0) else self._options._timeout
        run_monitored_barrier(self._comm, timeout.total_seconds(), wait_all_ranks)

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        return Work(self._calls.run_send(tensors, destination, tag))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return Work(self._calls.run_receive(tensors, source, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return Work(self._calls.run_receive(tensors, None, tag))

    @property
    def supports_coalescing(self) -> bool:
        """True with CUDA, where a send and a receive on one stream can deadlock unless they are batched."""
        return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]

    def start_coalescing(self) -> None:
        self._calls.start_batch()

    def end_coalescing(self) -> Work:
        return Work(self._calls.end_batch())

    def split(self, _store: c10d.Store, ranks: list[int], options: c10d.Backend.Options) -> "Backend | None":
        comm = self._comm.group(options.group_name, ranks)
        return comm and Backend(comm, options._timeout)

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """No-op: ranks outside a group do not participate in its creation."""

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        # PyTorch always passes `timeout`, so RINGLEADER_TIMEOUT overrides only PyTorch's default value.
        env_timeout = os.environ.get("RINGLEADER_TIMEOUT") if timeout == dist.default_pg_timeout else None
        self._comm.set_timeout(env_timeout or timeout.total_seconds())
        self._options._timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._comm.total_calls

    def _set_sequence_number_for_group(self) -> None:
        """No-op: the sequence number starts at the same value on all ranks."""

    def abort(self) -> None:
        self._comm.abort("the process group was aborted")
        # The calls in flight fail because the program has asked for it.
        with contextlib.suppress(Error):
            self.shutdown()

    def shutdown(self) -> None:
        """Waits for the calls in flight, and raises an error that the program has not been given."""
        global _world
        if self._comm is _world:
            _world = None
        report_raised_errors()
        self._calls.close_group()
