"""Types of the arguments of communicator methods."""

from typing import Any, Literal, Protocol

Op = Literal["sum", "product", "min", "max", "mean", "and", "or", "xor"]


class Array(Protocol):
    """An object that implements DLPack, such as a NumPy array or a PyTorch tensor."""

    def __dlpack__(self) -> Any: ...


class State(Protocol):
    """Serializable training state that is sent to a rank that joins an elastic job."""

    def save(self) -> bytes: ...

    def load(self, data: bytes, /) -> None: ...
