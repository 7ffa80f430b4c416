"""PyTorch's `Work` interface, as a view of a call's outcome in the extension module."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from .. import Error
from .._native import Outcome
from .future_errors import complete_future


class WaitTimeoutError(Error, TimeoutError):
    """The timeout of `Work.wait` has expired. The call continues, and the group has not failed."""


class _Lookup(threading.local):
    """`works` is a list while this thread looks for the `Work` inside PyTorch's wrapper."""

    works: "list[Work] | None" = None


_lookup = _Lookup()


class Work(dist.Work):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self._outcome = outcome
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._outcome.wait_for_completion(timeout):
            raise WaitTimeoutError(f"Timed out: the call did not complete within the `timeout` of {timeout}")
        return True

    def synchronize(self) -> None:
        self._outcome.wait_for_completion()

    def is_completed(self) -> bool:
        if _lookup.works is not None:
            _lookup.works.append(self)
            return False
        return self._outcome.is_completed()

    def is_success(self) -> bool:
        # In this order, a call that fails between the two tests is not a success.
        return self._outcome.is_ready() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.get_exception()

    def result(self) -> list[torch.Tensor]:
        return self._outcome.get_results()

    def source_rank(self) -> int:
        return self._outcome.get_source_rank()

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self._future is None:
            outcome = self._outcome
            # With `devices`, a consumer's stream waits for the stream that is current at the completion.
            devices = {device for device in outcome.get_devices() if device.type == "cuda"}
            future: Future[list[torch.Tensor]] = Future(devices=list(devices))
            outcome.add_callback(functools.partial(complete_future, future, outcome))
            self._future = future
        return self._future


def make_work(outcome: Outcome | None) -> Work | None:
    """A synchronous call has no outcome and no `Work`."""
    return None if outcome is None else Work(outcome)


@functools.cache
def forward_status_methods() -> None:
    """Makes `is_success` and `exception` reach this module's `Work`. Other backends are not affected.

    A program gets PyTorch's C++ wrapper of a `Work`. The wrapper forwards `is_completed` to Python, but
    answers these two methods from a field that Python cannot set, and so always reports success.
    """

    def forward_method(original_method: Callable[[dist.Work], Any], method: Callable[[Work], Any]) -> Any:
        def call_method(wrapper: dist.Work) -> Any:
            works: list[Work] = []
            _lookup.works = works
            try:
                wrapper.is_completed()
            finally:
                _lookup.works = None
            return method(works[0]) if works else original_method(wrapper)

        return call_method

    for name in ("is_success", "exception"):
        setattr(dist.Work, name, forward_method(getattr(dist.Work, name), getattr(Work, name)))
