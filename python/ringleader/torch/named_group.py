"""A process group that reports the backend's name. PyTorch's class reports "custom" for all plugins."""

from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import DEVICES, NAME


class NamedGroup(dist.ProcessGroup):
    def __init__(self, options: Any, backend: c10d.Backend) -> None:
        original_group, backend_type = options.process_group, dist.ProcessGroup.BackendType.CUSTOM
        super().__init__(original_group.get_group_store(), options.group_rank, options.group_size)
        self.bound_device_id = original_group.bound_device_id
        self._set_default_backend(backend_type)
        for device in DEVICES:
            self._register_backend(torch.device(device), backend_type, backend)

    def getBackendName(self) -> str:
        return NAME


def may_replace_group(caller_frame: FrameType) -> bool:
    """Returns False if replacing the group would discard other backends or PyTorch's debug wrapper.

    PyTorch 2.16 has no hook for a group's name, and does not pass the requested backends to a plugin: the
    options omit them, and `process_group` has none registered yet when the first is created. They are
    therefore read from `caller_frame`. If the variable is renamed, the only effect is the name "custom".
    """
    return caller_frame.f_locals.get("backend") == NAME and c10d.get_debug_level() != c10d.DebugLevel.DETAIL
