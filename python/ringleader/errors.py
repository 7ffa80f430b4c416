"""The exceptions that Ringleader raises."""


class Error(RuntimeError):
    """The base exception. `rank`, `hostname` and `pid` identify the rank that caused it, or are None."""

    rank: int | None = None
    """The global rank, not the group rank."""
    hostname: str | None = None
    pid: int | None = None


class GroupError(Error):
    """The group has failed, on every rank. The call's output is undefined."""


class RankLostError(GroupError):
    """A rank died, left while a call required it, or is unreachable. An elastic job can recover."""


class MismatchError(GroupError):
    """Ranks issued mismatched calls. The message lists each rank's call."""


class CallTimeoutError(GroupError):
    """A call timed out. `rank` is a rank that did not enter the call."""


class ArgumentError(Error, ValueError):
    """An argument is invalid, and no data was sent. The group stays usable if all ranks raised this."""


class SettingError(Error, ValueError):
    """A setting or the token is missing or invalid."""


class JoinError(Error):
    """The rendezvous failed, or the coordinator rejected this rank."""


class ClosedError(Error):
    """The communicator was closed, its epoch has ended, or it belongs to the process that forked this one."""
