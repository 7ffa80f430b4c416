"""Completes futures. An error in a future counts as reported only once the program has read it."""

from collections import deque

import torch
from torch.futures import Future

from .._native import Outcome
from ..process_exit import exit_callbacks

# An error that is evicted from `_stored_errors` stays unreported.
MAX_STORED_ERRORS = 1024


class FutureError(RuntimeError):
    """The error of a call, as its future raises it."""

    _format_count = 0

    def __str__(self) -> str:
        self._format_count += 1
        return super().__str__()

    def was_raised(self) -> bool:
        """PyTorch's C++ future has no hook for reads, so this tests for their effects on the exception.

        An exception that was caught has a traceback. Before Python 3.12, one that has left a callback has
        none, but PyTorch has formatted it for a second time; the first is in `set_exception`.
        """
        return self.__traceback__ is not None or self._format_count > 1


_stored_errors: deque[tuple[FutureError, Outcome]] = deque(maxlen=MAX_STORED_ERRORS)


def complete_future(future: Future[list[torch.Tensor]], outcome: Outcome) -> None:
    """Sets the result or the error of `outcome`, which is ready, on `future`."""
    cause = outcome.peek_exception()
    if cause is None:
        try:
            results = outcome.get_results()
        except Exception as error:
            cause = error
        else:
            return future.set_result(results)
    future_error = FutureError(f"{type(cause).__name__}: {cause}")
    _stored_errors.append((future_error, outcome))
    future.set_exception(future_error)  # type: ignore[arg-type]


def report_raised_errors() -> None:
    """Tells the library which errors futures have raised. Call it before a check for unreported errors."""
    for _ in range(len(_stored_errors)):
        error, outcome = _stored_errors.popleft()
        if error.was_raised():
            outcome.get_exception()
        else:
            _stored_errors.append((error, outcome))


exit_callbacks.append(report_raised_errors)
