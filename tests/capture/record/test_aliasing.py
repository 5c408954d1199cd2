"""Writes, views and shared memory."""

import pytest
import torch

import pliant
from harness import assert_call_matches, check, randn


def test_writes_through_views_reach_the_input(backend):
    def fn(x, row):
        before = x[0].clone()
        x[0] = row
        x.t()[1::2].mul_(2)
        x.view(-1)[-1:] += 1
        x[:, 0] -= x[:, -1].sum()
        return before, x

    check(fn, *[(randn(n, m), randn(m)) for n, m in [(3, 4), (1, 1), (7, 20)]])


def test_a_write_bumps_the_version_and_a_read_does_not():
    x, y = randn(3), randn(3)
    pliant.compile(lambda x, y: x.add_(y), fullgraph=True)(x, y)
    assert (x._version, y._version) == (1, 0)


def test_results_alias_as_in_eager(backend):
    def fn(x):
        y = x * 2
        return x[1:], x.detach(), y, y.t()[0], y.detach(), x * 2, x.clone()

    check(fn, *[(randn(*s, grad=True),) for s in [(3, 4), (2, 1), (5, 5)]])


def test_a_returned_view_keeps_its_base():
    x = randn(4, 2)
    assert pliant.compile(lambda x: x[1:].t(), fullgraph=True)(x)._base is x


def test_whether_a_reshape_aliases_is_guarded_only_if_it_shows():
    inputs = [randn(3, 4).t(), randn(3, 1).t(), randn(2, 5).t()]
    check(lambda x: x.reshape(-1) + 1, *[(x,) for x in inputs])
    for fn in (lambda x: x.t().reshape(-1).add_(1) * 1, lambda x: x.t().contiguous()):
        compiled = pliant.compile(fn, fullgraph=True)
        for shape in [(3, 4), (1, 4), (3, 4), (4, 1)]:
            assert not assert_call_matches(compiled, fn, (randn(*shape),))


def test_a_tensor_passed_twice_is_tied_only_if_it_is_written():
    x = randn(3)
    check(lambda a, b: a * 2 + b, (x, x), (randn(4), randn(4)))
    calls = [(randn(2), randn(2)), (x, x), (randn(5), randn(5))]
    check(lambda a, b: a.add_(1) * b, *calls, compiles=2, captures=3)


def test_identity_of_tensors_is_guarded():
    x = randn(3)
    check(lambda a, b: a + 1 if a is b else a - b, (x, randn(3)), (x, x), compiles=2, captures=3)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overlapping_inputs_run_eagerly_and_others_still_compile(order):
    def fn(a, b):
        return a.mul_(2) + b

    base = randn(6)
    calls = [(randn(4), randn(4)), (base[:4], base[2:])]
    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning, match="overlaps another"):
        for i in order:
            assert_call_matches(compiled, fn, calls[i])
    assert pliant.stats(compiled).eager_calls == 1


def test_a_write_that_overlaps_its_operand_is_refused():
    with pytest.raises(pliant.CaptureError, match="overlaps what it reads"):
        pliant.compile(lambda x: x[:, 1:].add_(x[:, :-1]), fullgraph=True)(randn(3, 4))


def test_library_calls_that_write(backend):
    def fn(x, index):
        x.index_add_(0, index, x[index] * 2)
        y = x * 3
        kept = y.sin()
        return y[:, 1:].cumsum_(0), y.uniform_(), kept

    check(fn, (randn(4, 3), torch.tensor([0, 0, 2])), (randn(2, 5), torch.tensor([1])))


def test_writes_before_an_error_happen_once():
    def fn(count, x, index):
        count += 1
        picked = x[index]
        count += 10
        return picked

    check(fn, *[(torch.zeros(1), randn(3), torch.tensor([i])) for i in (0, 3, 2)])


def test_a_literal_is_fresh_on_each_call():
    check(lambda x: torch.tensor([1.0, 2.0]).add_(x.sum()), (randn(3),), (randn(5),), (randn(0),))


def test_results_of_earlier_calls_are_not_reused():
    compiled = pliant.compile(lambda x: x + 1, fullgraph=True)
    results = [compiled(torch.full((100_000,), float(i))) for i in range(4)]
    assert [result.unique().item() for result in results] == [1, 2, 3, 4]


def test_a_reshape_that_eager_makes_a_view_gives_its_layout_on():
    def fn(x, rows):
        return x.t().reshape(rows, -1, x.size(0)) + 1

    compiled = pliant.compile(fn, fullgraph=True)
    for shape, rows in [((3, 4), 2), ((2, 6), 3), ((4, 1), 1)]:
        assert not assert_call_matches(compiled, fn, (randn(*shape), rows))


def test_merging_heads_costs_no_capture_at_any_size():
    shapes = [(2, 5, 8), (1, 1, 8), (3, 1, 8), (1, 4, 8)]
    heads = lambda x: x.unflatten(2, (2, 4)).transpose(1, 2).contiguous().sin()  # noqa: E731
    check(lambda x: heads(x).transpose(1, 2).flatten(2), *[(randn(*s),) for s in shapes])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("expands", [False, True])
def test_a_size_that_comes_to_broadcast_changes_the_layout(expands, grad):
    def fn(x, y):
        return (x.t().expand(y.shape) if expands else x.t()) + y

    compiled = pliant.compile(fn, fullgraph=True)
    for shape in [(4, 5), (1, 5), (4, 1), (4, 5)]:
        assert not assert_call_matches(compiled, fn, (randn(*shape, grad=grad), randn(5, 4)))


def test_a_result_with_gaps_keeps_them_after_a_write():
    def fn(x):
        y = x.slice_scatter(x[1:].sin(), 0, 1)
        y[0] = 3
        return y, y[1:].t()

    check(fn, *[(randn(n, 2 * n)[:, ::2],) for n in (3, 5, 2)])


def test_a_returned_view_may_be_given_a_history():
    compiled = pliant.compile(lambda x: x[1:], fullgraph=True)
    for n in (3, 6):
        x, gain = torch.ones(n), torch.tensor(2.0, requires_grad=True)
        compiled(x).mul_(gain)
        assert torch.autograd.grad(x.sum(), gain)[0] == n - 1


def test_a_returned_view_of_another_dtype():
    check(lambda x: (x + 1).view(torch.int32), (randn(3, 2),), (randn(5, 4),))


def test_a_sum_of_many_inputs_has_sizes_of_linear_extent():
    calls = [([randn(n, 1 if i % 7 else 3) for i in range(60)],) for n in (4, 2)]
    check(sum, *calls, tolerance=1e-5)


@pytest.mark.parametrize("order", [(0, 0, 2, 2), (1, 2, 0, 1)], ids=["repeated", "chained"])
def test_a_list_op_sees_its_own_earlier_writes(order):
    def fn(*xs):
        chosen = [xs[i] for i in order]
        torch._foreach_add_(chosen[:2], chosen[2:])

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning, match="overlaps"):
        for n in (3, 5):
            assert_call_matches(compiled, fn, (randn(n), randn(n), randn(n)))
