"""The `torch.distributed` backend. PyTorch finds `register` through the package's entry point."""

import re

NAME = "ringleader"
DEVICES = ("cpu", "cuda")

MIN_TORCH_VERSION = (2, 16)


def register() -> None:
    """Registers the backend. PyTorch calls this on the first `init_process_group("ringleader")`."""
    import torch
    import torch.distributed as dist

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < MIN_TORCH_VERSION:
        raise RuntimeError(
            f"the ringleader backend requires PyTorch {MIN_TORCH_VERSION[0]}.{MIN_TORCH_VERSION[1]} or "
            f"later, got {torch.__version__}; upgrade PyTorch, or use ringleader.join(), which accepts "
            "tensors of any version"
        )
    from .backend import create_backend

    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=list(DEVICES))
