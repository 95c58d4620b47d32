"""Interleaved timing. A machine's speed drifts, so only ratios from one run mean anything."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

Sampler: TypeAlias = Callable[[], float]
"""Does the work once, and returns the seconds that its timed part took."""

_TURN_SECONDS = 0.02


def timed(work: Callable[[], object], wait: Callable[[], object] = lambda: None, repeats: int = 1) -> Sampler:
    """`wait` blocks until a device has finished. Between `repeats` the host runs ahead of it, as in training."""
    turns = range(repeats)

    def sample() -> float:
        wait()
        start = time.perf_counter()
        for _ in turns:
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    return sample


def medians(samplers: Mapping[str, Sampler], seconds: float = 2.0, min_rounds: int = 5) -> dict[str, float]:
    """Give the samplers short turns in shuffled order, and return the median seconds of each."""
    for sample in samplers.values():
        for _ in range(3):  # state is allocated, and kernels are compiled
            sample()
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order, shuffle = list(samplers), random.Random(0).shuffle
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        shuffle(order)
        for name in order:
            turn_ends = time.perf_counter() + _TURN_SECONDS
            turn = [samplers[name]()]
            while time.perf_counter() < turn_ends:
                turn.append(samplers[name]())
            samples[name] += turn[1:] or turn  # the first of a turn finds a rival's data in the cache
        rounds += 1
    return {name: statistics.median(values) for name, values in samples.items()}
