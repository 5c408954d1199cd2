"""A library call's arguments are plain data in the plan, and reach the operator as they were."""

import pytest
import torch
import torch.nn.functional as F

from harness import check, randn

library = torch.library.Library("arguments", "DEF")
seen = []


def define(name, type):
    def kernel(x, value):
        seen.append(value)
        return x + 1

    library.define(f"{name}(Tensor x, {type} value) -> Tensor")
    library.impl(name, kernel, "CPU")
    return getattr(torch.ops.arguments, name)


VALUES = {
    "text": ("str", 'a "word", and more'),
    "texts": ("str[]", ["a", ""]),
    "nothing": ("int[]?", None),
    "no_items": ("int[]", []),
    "ints": ("int[]?", [-(2**63), 5]),
    "nested": ("int[][]", [[1], [2, 3]]),
    "gaps": ("int?[]", [1, None]),
    "reals": ("float[]", [0.1, -0.0, float("inf")]),
    "flags": ("bool[]", [True, False]),
    "scalars": ("Scalar[]", [1, 2.5, True, 1j]),
    "unsigned": ("Scalar", 2**63 + 1),
    "device": ("Device", torch.device("cuda", 1)),
    "dtype": ("ScalarType", torch.bfloat16),
    "pair": ("(int, str)", (3, "b")),
    "table": ("Dict(str, float)", {"b": 1.5, "a": 2.0}),
    "no_pair": ("()", ()),
    "any_list": ("Any", [1, 2]),
    "any_pair": ("Any", (1, "a")),
    "any_table": ("Any", {"a": 1}),
    "any_items": ("Any[]", [1, [2]]),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_literal(name):
    type, value = VALUES[name]
    op = define(name, type)
    seen.clear()
    check(lambda x: op(x, value), (randn(3),), (randn(1),), (randn(0),))
    assert [repr(each) for each in seen] == [repr(value)] * 6


def test_sizes_and_tensors_among_the_items():
    def fn(x):
        rows = x.new_tensor([0, 1], dtype=torch.long)
        return F.pad(x, (1, x.size(0)), "replicate") * 2j, x.index_put((rows,), x[0])

    check(fn, (randn(2, 4),), (randn(5, 2),))
