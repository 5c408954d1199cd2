"""`random`, `deque` and `copy`."""

import collections
import copy
import dataclasses
import random

import pytest
import torch

import pliant
from harness import assert_same, check, randn

OWN = random.Random()


@pytest.mark.parametrize(
    ("draw", "compiles"),
    [
        (lambda: random.random(), 1),
        (lambda: random.uniform(1, 2) + random.random(), 1),
        (lambda: random.randint(2, 9), 1),
        (lambda: OWN.random() - random.random(), 1),
        (lambda: random.choice([2, 3]), 2),
        (lambda: 1.0 if random.random() < 0.5 else -1.0, 2),
    ],
)
def test_draws_are_eagers(draw, compiles):
    compiled, outcomes = pliant.compile(lambda x: x * draw(), fullgraph=True), []
    for function in (compiled, lambda x: x * draw()):
        random.seed(0), OWN.seed(1)
        results = [function(torch.ones(rows)) for rows in range(12)]
        outcomes.append((results, random.random(), OWN.random()))
    assert_same(*outcomes)
    assert pliant.stats(compiled).compiles == compiles


def test_a_bounded_deque():
    def fn(x, recent):
        recent.append(x.sum(0))
        return x - torch.stack(list(recent)).mean(0)

    compiled = pliant.compile(fn, fullgraph=True)
    ours, theirs = (collections.deque([torch.ones(4)], maxlen=2) for _ in range(2))
    for rows in (3, 1, 0, 5):
        x = randn(rows, 4)
        assert_same((compiled(x, ours), list(ours)), (fn(x, theirs), list(theirs)))
    assert pliant.stats(compiled).captures == 2


def test_a_deque_that_is_only_appended_to_may_have_any_length():
    log = collections.deque(maxlen=3)
    compiled = pliant.compile(lambda x: log.append(x.sum()), fullgraph=True)
    for rows in range(5):
        compiled(torch.ones(rows))
    assert (list(log), pliant.stats(compiled).captures) == ([2, 3, 4], 1)


@dataclasses.dataclass
class Config:
    gain: float
    widths: list


def test_a_deep_copy_of_a_config():
    config = Config(2.0, [1, 2])

    def fn(x):
        own = copy.deepcopy(config)
        own.widths.append(3)
        return x * own.gain * sum(own.widths)

    compiled = check(fn, (randn(3),), (randn(1),))
    config.widths[0] = 5
    assert compiled(torch.ones(())) == 20
    assert config.widths == [5, 2]


def test_a_deep_copy_of_a_set():
    names = {"a"}
    compiled = check(lambda x: x * len(copy.deepcopy(names) | {"b"}), (randn(3),), (randn(1),))
    names.add("c")
    assert compiled(torch.ones(())) == 3
