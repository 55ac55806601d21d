"""The library's exceptions. Each is raised before anything is written."""


class Error(Exception):
    """Base class of every error that tapwise raises."""


class ArgumentError(Error, ValueError):
    """An argument is wrong. The message names it, what it was and what was expected."""


class NoAlgorithmError(Error, RuntimeError):
    """No algorithm solves the problem within the options. The message gives each one's reason.

    `least_workspace` is the smallest `workspace_limit` that would do, or None if no limit would.
    """

    def __init__(self, message: str, least_workspace: int | None = None) -> None:
        super().__init__(message)
        self.least_workspace = least_workspace


def describe(cause: BaseException) -> str:
    """Any exception, for a report."""
    return f"{type(cause).__name__}: {str(cause).strip()}"
