"""A pytest plugin that runs `test_cuda.py` on a PyTorch version that the backend does not support.

    pytest -p older_torch tests/python/test_cuda.py

Such versions cannot call a `Backend` implemented in Python. A mock replaces that base class, and a
`ProcessGroup` forwards calls to it. `ringleader.torch.backend` and the layers below it are not mocked.
"""

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d


class MockBackend:
    class Options:
        def __init__(self, _name, timeout):
            self._timeout = timeout

    def __init__(self, rank, world_size):
        self.rank, self.size = lambda: rank, lambda: world_size


original_backend_class, c10d.Backend = c10d.Backend, MockBackend
from ringleader.torch import NAME, backend  # noqa: E402

c10d.Backend = original_backend_class


class ForwardingGroup(dist.ProcessGroup):
    def __init__(self, group, options):
        super().__init__(group.group_rank, group.group_size)
        self.backend = backend.create_backend(group, options)

    def getBackendName(self):
        return NAME

    def shutdown(self):
        self.backend.shutdown()


def make_forwarder(method):
    return lambda self, *arguments, **opts: getattr(self.backend, method)(*arguments, *opts.values())


for method in (
    "allreduce",
    "allgather",
    "barrier",
    "broadcast",
    "recv",
    "recv_anysource",
    "reduce_scatter",
    "send",
):
    setattr(ForwardingGroup, method, make_forwarder(method))


def batch_isend_irecv(messages):
    """Replaces `dist.batch_isend_irecv`, which in these versions does not coalesce for a subclass."""
    group_backend = messages[0].group.backend
    group_backend.start_coalescing()
    for message in messages:
        message.op(message.tensor, message.peer)
    return [group_backend.end_coalescing()]


dist.batch_isend_irecv = batch_isend_irecv
dist.Backend.register_backend(NAME, ForwardingGroup, extended_api=True, devices=["cpu", "cuda"])
