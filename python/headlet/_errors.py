"""The exceptions, and which one each of the agent's errors becomes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._jobs import Status


class HeadletError(Exception):
    """The base of all of headlet's own."""


class InvalidInput(HeadletError, ValueError):
    """An option or a task file makes no sense."""


class NeverFits(InvalidInput):
    """The job asks for more than the machine has."""


class UnknownJob(HeadletError, LookupError):
    """There is no such job, or it was pruned."""


class WrongState(HeadletError):
    """The job is in no state for that."""


class Forbidden(HeadletError):
    """It is not this user's to do."""


class Rejected(Forbidden):
    """The admin policy said no."""


class Overloaded(HeadletError):
    """One of the agent's limits was reached."""


class Unavailable(HeadletError):
    """There is no agent, and none can be started from here."""


class JobFailed(HeadletError):
    """A job that was waited for with `check=True` did not succeed."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return str(self.status)


_BY_KIND: dict[str, type[HeadletError]] = {
    "Invalid": InvalidInput,
    "NeverFits": NeverFits,
    "UnknownJob": UnknownJob,
    "UnknownService": InvalidInput,
    "WrongState": WrongState,
    "Forbidden": Forbidden,
    "Unauthenticated": Forbidden,
    "Rejected": Rejected,
    "Overloaded": Overloaded,
    "PoolFull": Overloaded,
    "Unavailable": Unavailable,
    "MachineStopping": Unavailable,
}


def from_json(failure: dict[str, Any]) -> HeadletError:
    error = failure["error"]
    # An error without parts is only its name.
    kind = error if isinstance(error, str) else next(iter(error))
    return _BY_KIND.get(kind, HeadletError)(failure["message"])
