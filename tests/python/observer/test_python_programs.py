"""Seeded random Python: containers, closures and exceptions, with state changed between calls."""

import dataclasses
import os
import random
import textwrap

import pytest
import torch

import pliant
from harness import assert_same

PROGRAMS = 5000 if os.environ.get("PLIANT_TEST_ALL") else 150
SETUP = """
class Holder:
    gain = 1
    def __init__(self): self.value, self.items = torch.ones(()), []
    @property
    def twice(self): return self.value * 2
class Slotted:
    __slots__ = ("value",)
def make_counter():
    count = 0
    def bump(step=1):
        nonlocal count
        count += step
        return count
    return bump
holder, slotted, bump = Holder(), Slotted(), make_counter()
items, other, table, tags, total = [1, torch.zeros(())], [2], {"a": 1}, {"a"}, 0
"""
# `{v}` is a value, `{k}` a key and `{l}` a list. Values are numbers and tensors of no dimensions.
LISTS = ["items", "other", "holder.items", "own"]
VALUES = """
    1; 2.5; n; x.sum(); x.size(0); total; holder.value; holder.twice; holder.gain; bump(); bump(n)
    len({l}); sum({l}); {l}[0]; {l}[-1]; {l}[n]; {l}.pop(); table[{k}]; table.get({k}, 3)
    len(table); table.pop({k}); table.setdefault({k}, 4); sum(table.values()); int({k} in tags)
    len(tags); slotted.value; getattr(holder, {k}, 5); sum(v * 2 for v in {l})
    (lambda y=n: y + total)(); int(items is other); sum(len(key) for key in table)
    len([*{l}, *{l}])
"""
STATEMENTS = """
    x = x + {v}; x = x * 0.5 - {v}; total = {v}; total = total + {v}; {l}.append({v}); {l}[0] = {v}
    {l}.insert(0, {v}); del {l}[:1]; {l}.extend([{v}, 1]); {l}.reverse(); {l}.clear()
    {l}[1:] = [{v}]; table[{k}] = {v}; table[{k}] = table[{k}] + 1; del table[{k}]
    table.update(b={v}); tags.add({k}); tags.discard({k}); tags.remove({k})
    holder.value = x.sum() + {v}; holder.gain = {v}; del holder.gain; setattr(holder, {k}, {v})
    slotted.value = {v}; del slotted.value; holder.items = [{v}]; holder.items = {l}; other = {l}
    own = {l}; own = {l}[:]; raise KeyError({k})
"""
BLOCKS = [
    "if {l}:\n{0}\nelse:\n{1}",
    "if {k} in table:\n{0}",
    "if n > 0:\n{0}\nelse:\n{1}",
    "for v in list({l})[:3]:\n    x = x + v\n{0}",
    "try:\n{0}\nexcept (LookupError, AttributeError):\n{1}",
    "try:\n{0}\nexcept (LookupError, AttributeError):\n    pass\nfinally:\n{1}",
]
# What the caller does between calls.
CHANGES = """
    pass; pass; pass; items.append(7); items.clear(); other = items; other = [torch.ones(())]
    bump(); table['b'] = torch.ones(()); table.clear(); table = dict(reversed(table.items()))
    tags.add('b'); Holder.gain = 3; holder = Holder(); slotted.value = 6; total = 2.0
    bump = make_counter()
"""


def choose(rng, choices):
    return rng.choice([c.strip() for line in choices.strip().splitlines() for c in line.split(";")])


@dataclasses.dataclass
class Filler:
    """Gives something new for each hole in a template."""

    rng: random.Random

    def __getitem__(self, hole):
        if hole == "v":
            return choose(self.rng, VALUES).format_map(self)
        return self.rng.choice(LISTS if hole == "l" else ["'a'", "'b'", "'cc'"])


def block(rng, depth, count):
    lines, filler = [], Filler(rng)
    for _ in range(count):
        if depth > 0 and rng.random() < 0.4:
            inner = [block(rng, depth - 1, rng.randint(1, 3)) for _ in range(2)]
            lines.append(rng.choice(BLOCKS).format(*inner, l=filler["l"], k=filler["k"]))
        else:
            lines.append(choose(rng, STATEMENTS).format_map(filler))
    return textwrap.indent("\n".join(lines), "    ")


def program(rng):
    body = textwrap.indent(block(rng, 2, rng.randint(2, 7)), "    ")
    return (
        "def fn(x, n):\n    global total, other\n    own = [n]\n"
        f"    try:\n{body}\n    except {rng.choice(['KeyError', 'Exception', 'Exception'])}:\n"
        "        x = -x\n    return x, own"
    )


def outcome(scope, fn, args):
    """All that the caller can see: the result, the state, and which of the lists are one."""
    try:
        result = fn(*args)
    except (LookupError, AttributeError) as error:
        result = None, type(error).__name__
    holder = scope["holder"]
    lists = [result[1], scope["items"], scope["other"], holder.items]
    state = [vars(holder).items(), scope["table"].items(), sorted(scope["tags"]), lists]
    numbers = scope["total"], scope["bump"](0), getattr(scope["slotted"], "value", None)
    return result, [list(part) for part in state], numbers, [[a is b for a in lists] for b in lists]


@pytest.mark.filterwarnings("ignore:.*(it raised|deletes twice):pliant.FallbackWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program_matches_eager(seed):
    rng = random.Random(seed)
    source = program(rng)
    print(source)
    ours, theirs = {"torch": torch}, {"torch": torch}
    for scope in (ours, theirs):
        exec(SETUP + source, scope)
    compiled = pliant.compile(ours["fn"])
    for _ in range(8):
        change, args = choose(rng, CHANGES), (torch.randn(rng.randrange(4)), rng.randrange(3))
        print(change, args)
        for scope in (ours, theirs):
            exec(change, scope)
        before = pliant.stats(compiled).eager_calls
        want = outcome(theirs, theirs["fn"], args)
        assert_same(outcome(ours, compiled, args), want, 1e-4)
        may_fall_back = want[0][0] is None or "del slotted" in source or "del holder" in source
        assert may_fall_back or pliant.stats(compiled).eager_calls == before
