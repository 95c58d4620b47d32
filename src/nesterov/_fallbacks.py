"""Remembers which quick ways have failed in this process, and tells the user once of each."""

import warnings

failed: set[str] = set()


def give_up(what: str, reason: object) -> None:
    if what not in failed:
        failed.add(what)
        reason = f"{type(reason).__name__}: {reason}" if isinstance(reason, Exception) else reason
        message = f"nesterov cannot use {what}, so its steps give the same results more slowly: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
