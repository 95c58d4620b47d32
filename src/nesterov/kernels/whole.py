"""Lets the writes of a step happen all together, so that Ctrl-C lands before them or after."""

import _signal as signal  # `signal` wraps these functions in lookups that take a fifth of a small step
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from operator import call
from typing import Any

_HELD = (signal.SIGINT, signal.SIGTERM)


def natively(actions: Iterable[Callable[[], object]]) -> None:
    """Call functions that are not written in Python. It handles signals between bytecodes, and this has none."""
    deque(map(call, actions), maxlen=0)


def holding_signals(work: Callable[[], object]) -> None:
    """Call any function, and put off Python's handlers of Ctrl-C and of termination until it has returned."""
    if threading.current_thread() is not threading.main_thread():  # no handler runs on other threads
        work()
        return
    arrived: list[tuple[int, Any]] = []
    handlers: dict[int, Any] = {number: handler for number in _HELD if callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda *arrival: arrived.append(arrival))
        work()
    finally:
        for number in reversed(handlers):  # Ctrl-C last, so that it cannot cut this short
            signal.signal(number, handlers[number])
        for number, frame in arrived:
            handlers[number](number, frame)


class ProcessLock:
    """A lock that a forked child finds open, since the thread that held it is not there to release it."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = defaultdict(threading.RLock)

    def __call__(self) -> Any:
        return self._locks[os.getpid()]
