"""`monitored_barrier`: every rank sends a message to rank 0, which reports the missing ranks.

The error messages have the same prefixes as Gloo's, because programs match on them.
"""

import contextlib
import time

import torch

from .. import CallTimeoutError, Communicator, Error, GroupError

# Outside the range of PyTorch's 32-bit tags.
BARRIER_TAG = 1 << 63


def run_monitored_barrier(comm: Communicator, timeout: float, wait_all_ranks: bool) -> None:
    empty_tensor = torch.empty(0, device="cpu")
    if comm.rank != 0:
        try:
            comm.send(empty_tensor, 0, BARRIER_TAG)
            comm.receive(empty_tensor, 0, BARRIER_TAG)
        except GroupError as error:
            error.args = (
                f"Rank {comm.rank} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank 0: {error}",
            )
            raise
        return

    deadline, missing_ranks = time.monotonic() + timeout, []
    if timeout <= 0 and comm.size > 1:
        raise _abort_on_timeout(comm, "Rank 0 timed out in monitoredBarrier after 0 ms", None)
    receives = {rank: comm.start.receive(empty_tensor, rank, BARRIER_TAG) for rank in range(1, comm.size)}
    for rank, handle in receives.items():
        try:
            handle.wait(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            missing_ranks.append(rank)
            if not wait_all_ranks:
                break
        except GroupError as error:
            # All receives fail when the group fails, so report `error.rank` instead of `rank`.
            if error.rank in comm.global_ranks:
                culprit = comm.global_ranks.index(error.rank)
                error.args = (f"Rank {culprit} failed to pass monitoredBarrier: {error}",)
            raise
    if missing_ranks:
        rank_description = (
            f"Ranks {', '.join(map(str, missing_ranks))}" if wait_all_ranks else f"Rank {missing_ranks[0]}"
        )
        reason = f"{rank_description} failed to pass monitoredBarrier in {timeout * 1000:g} ms"
        raise _abort_on_timeout(comm, reason, comm.global_ranks[missing_ranks[0]])
    for rank in receives:
        comm.send(empty_tensor, rank, BARRIER_TAG)


def _abort_on_timeout(comm: Communicator, reason: str, rank: int | None) -> Error:
    """Aborts the group, which notifies the waiting ranks and invalidates late barrier messages."""
    comm.abort(reason)
    # The returned error reports the failure of the pending receives.
    with contextlib.suppress(GroupError):
        comm.wait_all()
    error = CallTimeoutError(reason)
    error.rank = rank
    return error
