"""Sparse all-reduce: every rank gathers all entries, and sums the entries that have the same index."""

import torch

from .. import Communicator, MismatchError

# The number of shape entries in the header that the ranks compare.
MAX_DIMENSIONS = 64


def all_reduce_sparse(tensor: torch.Tensor, comm: Communicator) -> None:
    local_tensor = tensor.detach().coalesce()
    indices, values = local_tensor.indices().t(), local_tensor.values()
    layout = [local_tensor.sparse_dim(), *local_tensor.shape, *[-1] * (MAX_DIMENSIONS - local_tensor.dim())]
    headers = torch.empty(comm.size, len(layout) + 1, dtype=torch.int64, device="cpu")
    comm.all_gather(torch.tensor([len(values), *layout], device="cpu"), headers)
    for peer_rank, (_, *peer_layout) in enumerate(headers.tolist()):
        if peer_layout != layout:
            shape = [length for length in peer_layout[1:] if length >= 0]
            raise MismatchError(
                f"mismatched sparse all_reduce: the local tensor has shape {list(local_tensor.shape)} with "
                f"{layout[0]} sparse dimensions, but rank {peer_rank} has shape {shape} with {peer_layout[0]}"
            )
    entry_counts: list[int] = headers[:, 0].tolist()

    def gather_rows(rows: torch.Tensor) -> torch.Tensor:
        all_rows = rows.new_empty(sum(entry_counts), *rows.shape[1:])
        row_size = rows.shape[1:].numel()
        comm.all_gather(rows.contiguous(), all_rows, counts=[count * row_size for count in entry_counts])
        return all_rows

    total = torch.sparse_coo_tensor(
        gather_rows(indices).t(), gather_rows(values), local_tensor.shape, check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
