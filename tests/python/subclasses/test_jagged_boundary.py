"""How jagged tensors enter a compiled function, are built in it and leave it; and bad offsets."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.nested import as_nested_tensor, masked_select, narrow, nested_tensor
from torch.nested import nested_tensor_from_jagged as from_jagged
from torch.nested._internal.nested_tensor import jagged_from_list

import pliant
from harness import randn


def jagged(*lengths):
    return nested_tensor([randn(n, 3) for n in lengths], layout=torch.jagged)


def parts(x):
    return x.values(), x.offsets(), x.lengths(), x._ragged_idx, x._maybe_max_seqlen


@pytest.mark.parametrize(
    "build",
    [
        lambda x, n: from_jagged(x.flatten(0, 1), lengths=n * 0 + x.size(1)),
        lambda x, n: from_jagged(x.flatten(0, 1), F.pad(n.cumsum(0), (1, 0)), n - 1, max_seqlen=9),
        lambda x, n: nested_tensor([x[0], x[0, :1]], layout=torch.jagged, dtype=torch.float64),
        lambda x, n: as_nested_tensor([x[0].t(), x[0, :1].t()], layout=torch.jagged),
        lambda x, n: as_nested_tensor(x, layout=torch.jagged),
        lambda x, n: narrow(x, 1, 1, n - 1, layout=torch.jagged),
        lambda x, n: masked_select(x[..., 0], x[..., 1] > 0),
        lambda x, n: jagged_from_list([x[0, : n[0].item()], x[-1]], None)[0],
    ],
)
def test_every_constructor_gives_what_eager_gives(build):
    def fn(x, n):
        return build(x, n).sin()

    compiled = pliant.compile(fn, fullgraph=True)
    for rows, width in [(3, 4), (6, 3), (4, 7)]:
        x, lengths = randn(rows, width, 3, grad=True), torch.randint(1, width, (rows,))
        got, want = compiled(x, lengths), fn(x, lengths)
        torch.testing.assert_close(parts(got), parts(want))
        assert got.requires_grad == want.requires_grad
        if want.requires_grad:
            torch.testing.assert_close(
                *[torch.autograd.grad(y.values().sum(), x) for y in (got, want)]
            )
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def test_a_result_has_the_ragged_size_of_its_argument():
    state = types.SimpleNamespace()

    def fn(inputs):
        x = inputs["x"]
        state.kept = x + state.other
        return x, x.shape, isinstance(x, torch.Tensor), type(x), x.is_nested, len(x)

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [(2, 3), (1, 0, 4)]:
        x, state.other = jagged(*lengths), jagged(*lengths)
        same, shape, *facts = compiled({"x": x})
        assert same is x
        assert (shape, state.kept.shape) == (x.shape, x.shape)
        assert facts == [True, type(x), True, len(lengths)]
        torch.testing.assert_close((state.kept - x).values(), state.other.values())
    assert pliant.stats(compiled).captures == 1


def test_a_jagged_leaf_gets_a_jagged_gradient():
    compiled = pliant.compile(lambda x: x.sum(1).square().sum(), fullgraph=True)
    for lengths in [(2, 3), (1, 0, 4)]:
        x = jagged(*lengths).requires_grad_()
        compiled(x).backward()
        want = [2 * row.sum(0).expand_as(row) for row in x.detach().unbind()]
        torch.testing.assert_close(list(x.grad.unbind()), want)


def test_rows_are_picked_and_padded():
    def fn(x, order):
        return x[order], x[1:], torch.cat([x, x]), x[-1], x.to_padded_tensor(-1.0)

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [(2, 3), (1, 0, 4)]:
        x, order = jagged(*lengths), torch.tensor([1, 1, 0])
        *batches, last, padded = compiled(x, order)
        rows = list(x.unbind())
        want = [[rows[i] for i in order], rows[1:], rows + rows]
        torch.testing.assert_close([list(y.unbind()) for y in batches], want)
        torch.testing.assert_close((last, padded), (rows[-1], x.to_padded_tensor(-1.0)))
    assert pliant.stats(compiled).compiles == 1


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_rows_that_differ_are_named(swapped, warm):
    def fn(query, values, offsets):
        built = from_jagged(values, offsets)
        return built * query if swapped else query * built

    compiled, values = pliant.compile(fn, fullgraph=True), randn(6, 3)
    if warm:
        compiled(jagged(2, 4), values, torch.tensor([0, 2, 6]))
    with pytest.raises(RuntimeError, match="row 0 has length") as error:
        compiled(jagged(2, 4), values, torch.tensor([0, 5, 6]))
    assert "`query`" in str(error.value)
    assert "built at " + __file__ in str(error.value)
    query = jagged(1, 5)
    result = compiled(query, values, torch.tensor([0, 1, 6]))
    torch.testing.assert_close(result.values(), query.values() * values)


@pytest.mark.parametrize(
    ("offsets", "lengths", "message"),
    [
        ([0, 4, 2, 6], None, "row 1 .* must not decrease"),
        ([-1, 2, 4, 6], None, "row 0 .* starts at -1"),
        ([0, 2, 4, 10**12], None, "row 2 .* past its 6 values"),
        ([0, 10**12, -5, 6], None, "row 0 .* past its 6 values"),
        ([0, 2, 4, 6], [1, 3, 1], "row 1 .* has length 3, but room for 2"),
        ([0, 2, 4, 6], [1, 1, -1], "row 2 .* has length -1"),
        ([0, 2, 4, 6], [1, 1], "3 rows, and lengths for 2"),
        ([0.0, 2, 4, 6], None, "int32 or int64"),
        ([[0, 2, 4, 6]], None, "one dimension"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
def test_bad_offsets_are_named(offsets, lengths, message, warm):
    def fn(values, offsets, lengths):
        x = from_jagged(values, offsets, lengths)
        return F.scaled_dot_product_attention(x, x, x).softmax(1).cumsum(1)[:, -1]

    compiled, values = pliant.compile(fn, fullgraph=True), randn(6, 3)
    good = torch.tensor([0, 2, 4, 6]), lengths and torch.tensor([1, 2, 1])
    if warm:
        compiled(values, *good)
    with pytest.raises(RuntimeError, match=message):
        compiled(values, torch.tensor(offsets), lengths and torch.tensor(lengths))
    torch.testing.assert_close(compiled(values, *good), torch.ones(3, 3))


def test_bad_offsets_in_an_argument_are_named():
    compiled = pliant.compile(lambda x: x * 2, fullgraph=True)
    compiled(from_jagged(randn(6, 3), torch.tensor([0, 2, 6])))
    with pytest.raises(RuntimeError, match="row 1"):
        compiled(from_jagged(randn(6, 3), torch.tensor([0, 2, 7])))


def test_an_op_that_the_layer_lacks_is_left_to_torch():
    x = jagged(2, 3)
    with pytest.warns(pliant.FallbackWarning, match="is_same_size"):
        assert pliant.compile(lambda x: x.is_same_size(x))(x)
