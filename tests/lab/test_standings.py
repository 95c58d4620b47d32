import math

import pytest
import torch
from scipy import stats

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.runs import Criterion, Epoch, Record, Run
from nesterov.lab.compare.standings import Standing, clearly_beats, common_target, rank, verdict

INF = math.inf


def run(loss, lr=0.1):
    """Two epochs, the first ending at twice the final loss."""
    epochs = [] if loss == INF else [Epoch(10, 1.0, 0.0, 2 * loss), Epoch(20, 3.0, 0.0, loss)]
    return Run(lr, 1, epochs, diverged=loss == INF, machine="")


def standing(label, losses, trials=()):
    record = Record(dict(enumerate(trials)), dict(enumerate(map(run, losses))))
    return Standing(Contestant(label, torch.optim.SGD, "name", {}, (0.01, 1.0)), record)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ({"A": [2, 2.1, 2.2], "B": [1, 1.2, 1.1]}, "B wins, with validation loss 1.1 against 2.1 for A"),
        ({"A": [1, 3, 2], "B": [2, 1, 2], "C": [9, 9, 9]}, "No clear difference between B and A."),
        ({"A": [1, 5, 9], "B": [1.1, 5.1, 9.11]}, "A wins"),
        ({"A": [1, 1], "B": [1, 1]}, "A and B have the same mean validation loss"),
        ({"A": [1], "B": [9]}, "one seed cannot rule out chance"),
        ({"A": [0.1, INF], "B": [5, 6]}, "B wins: every other optimizer diverged"),
        ({"A": [1, INF], "B": [INF, INF]}, "No winner"),
        ({"A": [1, 2]}, "nothing to compare"),
    ],
)
def test_verdict(results, expected):
    assert expected in verdict([standing(*item) for item in results.items()], Criterion())


def test_a_clear_lead_is_scipys_paired_test():
    ours, answers = [1.0, 2.0, 3.0], set()
    for lead in range(-10, 11):
        theirs = [1.0 + lead / 10, 2.1 + lead / 10, 3.3 + lead / 10]
        expected = stats.ttest_rel(ours, theirs, alternative="less").pvalue < 0.025
        assert clearly_beats(standing("A", ours), standing("B", theirs)) == expected
        answers.add(expected)
    assert answers == {True, False}


def test_the_common_target_is_one_that_half_of_the_field_reaches():
    field = [standing("D", [0.1, INF]), standing("C", [5, 5]), standing("B", [1, 2]), standing("A", [0.5, 1])]
    assert [each.label for each in rank(field)] == ["A", "B", "C", "D"]
    assert common_target(field) == 2
    assert [each.cost_to_reach(2) for each in field] == [None, None, (15, 2.0), (10, 1.0)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([1, 2, 3], "0.01, is at the edge"),
        ([3, 2, 1], "1, is at the edge"),
        ([5, 4.99, 5], "learned next to nothing"),
        ([INF] * 3, "diverged at every rate"),
    ],
)
def test_a_search_that_may_have_missed_says_so(losses, expected):
    assert expected in standing("A", [1], map(run, losses, [0.01, 0.1, 1.0])).tuning_warning(untrained_loss=5)


def test_a_best_rate_inside_the_range_gets_no_warning():
    assert standing("A", [1], map(run, [2, 1, INF], [0.01, 0.1, 1.0])).tuning_warning(untrained_loss=5) is None
