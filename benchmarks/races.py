"""Times our work among its rivals, and prints a row for each. Importing this makes the examples importable."""

import sys
from pathlib import Path

from nesterov.lab.bench import table
from nesterov.lab.bench.timing import medians

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]


def compare(work, sampler, *rivals, seconds=2.0):
    """Time our sampler among all rivals. Each rival is a dict of samplers by name, of which the fastest counts."""
    times = medians({"ours": sampler, **{name: s for peers in rivals for name, s in peers.items()}}, seconds, 9)
    for peers in rivals:
        table.print_row(work, times["ours"], {name: times[name] for name in peers})


def race(work, sampler, factory, *rivals, **options):
    """The same, with optimizer factories that `sampler` turns into samplers."""
    built = [{name: sampler(peer) for name, peer in peers.items()} for peers in rivals]
    compare(work, sampler(factory), *built, **options)
