"""Collectives on NumPy arrays and DLPack tensors that return a correct result or raise an error.

    comm = ringleader.join()
    comm.all_reduce(gradients, "mean")

Start such a program with `ringleader run -n 4 -- python PROGRAM`. PyTorch programs need no import:
call `torch.distributed.init_process_group("ringleader")`.
"""

from ._native import Calls, Communicator, Config, Handle, Receipt, __version__
from .errors import (
    ArgumentError,
    CallTimeoutError,
    ClosedError,
    Error,
    GroupError,
    JoinError,
    MismatchError,
    RankLostError,
    SettingError,
)
from .protocols import Array, Op, State

__all__ = [
    "ArgumentError",
    "Array",
    "CallTimeoutError",
    "Calls",
    "ClosedError",
    "Communicator",
    "Config",
    "Error",
    "GroupError",
    "Handle",
    "JoinError",
    "MismatchError",
    "Op",
    "RankLostError",
    "Receipt",
    "SettingError",
    "State",
    "__version__",
    "join",
]


def join(**settings: str | float | None) -> Communicator:
    """Joins the job that the `RINGLEADER_` variables describe, and blocks until all ranks have joined.

    Each keyword in `settings` overrides its variable, as in `join(coordinator="master", world_size=8)`.
    With no settings, the world size is 1.
    """
    return Config(**settings).join()
