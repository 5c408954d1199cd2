"""Writes to jagged tensors: slices, holes, offsets, histories and version counters."""

import pytest
import torch
import torch.nn.functional as F
from torch.nested import narrow
from torch.nested import nested_tensor_from_jagged as from_jagged

import pliant
from jagged_kit import LENGTHS, assert_served, batch_of, compile_to, either_way, offsets_of, rows_of


@either_way
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_slice_and_its_batch_see_each_others_writes(mode, falls_back):
    def fn(values, offsets):
        x = from_jagged(values, offsets)
        first, tail = x[:, 0], x[:, 1:]
        first[:, 0].detach().add_(1)
        after_first = values.clone()
        values.mul_(2)
        doubled = first.clone()
        tail[:, ::2].zero_()
        return after_first, doubled, tail.sum(1)

    compiled = compile_to(fn, falls_back)
    for lengths in LENGTHS:
        with mode():
            values = torch.randn(sum(lengths), 2)
            want = values.clone()
            rows = want.split(lengths)
            for row in rows:
                row[0, 0] += 1
            after_first = want.clone()
            want *= 2
            for row in rows:
                row[1::2] = 0
            firsts, tails = [row[0] for row in rows], [row[1:].sum(0) for row in rows]
            got = compiled(values, offsets_of(lengths))
        torch.testing.assert_close(got, (after_first, torch.stack(firsts), torch.stack(tails)))
        torch.testing.assert_close(values, want)
    assert_served(compiled, falls_back)


@either_way
def test_a_slice_of_a_leaf_cannot_be_written(falls_back):
    x = batch_of((2, 3), grad=True)
    before = x.values().detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        compile_to(lambda x: x[:, 0].zero_(), falls_back)(x)
    torch.testing.assert_close(x.values(), before)


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
def test_a_compiled_submodule_writes_through_a_slice_in_a_fallback():
    activation = torch.nn.Sequential(torch.nn.ReLU(inplace=True))
    compiled = compile_to(lambda x: (activation(x[:, 0]), x.sum(1))[1], falls_back=True)
    for lengths in LENGTHS:
        x = batch_of(lengths)
        want = [row[0].relu() + row[1:].sum(0) for row in rows_of(x)]
        torch.testing.assert_close(list(compiled(x)), want)


def assign(x, key, value):
    x[key] = value


WRITES = {
    "add_": lambda x: x.add_(torch.arange(len(x))[:, None, None] * 0 + 2),
    "exp_": lambda x: x.exp_(),
    "copy_": lambda x: x.copy_(x.contiguous() * 3),
    "inplace": lambda x: F.hardtanh(x, inplace=True),
    "out": lambda x: torch.mul(x, x, out=x),
    "columns": lambda x: assign(x, (..., 0), 5),
    "mask": lambda x: assign(x, x > 0, 0),
}


@either_way
@pytest.mark.parametrize("name", WRITES)
def test_a_write_leaves_holes_alone(name, falls_back):
    compiled = compile_to(WRITES[name], falls_back)
    for lengths in LENGTHS:
        cache = torch.randn(len(lengths), 6, 2) * 3
        want = cache.clone()
        for row, length in zip(want, lengths, strict=True):
            WRITES[name](row[None, :length])
        compiled(narrow(cache, 1, 0, torch.tensor(lengths), layout=torch.jagged))
        torch.testing.assert_close(cache, want)
    assert_served(compiled, falls_back)


def test_a_random_write_draws_for_the_holes_too():
    def fn(x):
        return F.dropout(x, 0.5, inplace=True), torch.rand(2)

    def on_values(x):
        return from_jagged(F.dropout(x.values(), 0.5), x.offsets(), x.lengths()), torch.rand(2)

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in LENGTHS:
        caches, found = [torch.ones(len(lengths), 6, 2) for _ in range(2)], []
        for function, cache in zip((on_values, compiled), caches, strict=True):
            torch.manual_seed(1)
            x, draw = function(narrow(cache, 1, 0, torch.tensor(lengths), layout=torch.jagged))
            found.append((rows_of(x), draw))
        torch.testing.assert_close(*found)
        assert caches[1][:, -1].eq(1).all()
    assert_served(compiled, False)


@either_way
def test_a_write_to_offsets_or_lengths_gives_new_rows(falls_back):
    def fn(values, offsets, lengths):
        x, holed = from_jagged(values, offsets) * 2, from_jagged(values, offsets.clone(), lengths)
        before = x.sum(1), holed.sum(1)
        offsets[1] -= 1
        lengths -= 1
        return *before, x.sum(1), holed.sum(1)

    compiled = compile_to(fn, falls_back)
    for lengths in LENGTHS:
        n = torch.tensor(lengths)
        got = compiled(torch.ones(sum(lengths)), offsets_of(lengths), n.clone())
        moved = n + F.pad(torch.tensor([-1, 1]), (0, len(n) - 2))
        assert [y.tolist() for y in got] == [y.tolist() for y in (2 * n, n, 2 * moved, n - 1)]
    assert_served(compiled, falls_back)
    with pytest.raises(RuntimeError, match="must not decrease"):
        compiled(torch.ones(2), torch.tensor([0, 0, 2]), torch.tensor([0, 2]))


@either_way
@pytest.mark.parametrize("needed_one", [False, True])
def test_a_written_input_joins_the_history(needed_one, falls_back):
    gain = torch.tensor([2.0, 3.0], dtype=torch.float64, requires_grad=True)

    def fn(x):
        early = x + 1
        x *= gain
        return early

    compiled = compile_to(fn, falls_back)
    for lengths in LENGTHS:
        source, found = batch_of(lengths, grad=needed_one), []
        for function in (fn, compiled):
            x = source * 2
            loss = function(x).values().sum() + x.values().square().sum()
            inputs = [gain, source._values] if needed_one else [gain]
            found.append(torch.autograd.grad(loss, inputs))
        torch.testing.assert_close(*found)
    assert_served(compiled, falls_back)


@either_way
def test_a_result_is_a_tensor_of_its_own(falls_back):
    bias = torch.ones(2, dtype=torch.float64, requires_grad=True)
    for grad in (False, True):
        compiled = compile_to(lambda x: F.linear(x, torch.eye(2).double()), falls_back)
        for lengths in LENGTHS:
            y = compiled(batch_of(lengths, grad=grad))
            assert not y._is_view()
            (gradient,) = torch.autograd.grad(y.add_(bias).values().sum(), bias)
            assert gradient.tolist() == [sum(lengths)] * 2
            assert not y.detach_().requires_grad
        assert_served(compiled, falls_back)


@either_way
def test_results_that_share_values_share_their_history(falls_back):
    def fn(x):
        y = x * 2
        return y, y.transpose(1, 2), x.transpose(1, 2)

    gain = torch.ones((), dtype=torch.float64, requires_grad=True)
    compiled = compile_to(fn, falls_back)
    for lengths in LENGTHS:
        x = batch_of(lengths) * 1
        total = x.values().sum().item()
        y, of_y, of_x = compiled(x)
        y.mul_(gain)
        of_x.mul_(gain)
        (gradient,) = torch.autograd.grad(of_y.values().sum() + x.values().sum(), gain)
        assert gradient.item() == pytest.approx(3 * total)
    assert_served(compiled, falls_back)


@either_way
def test_a_backward_notices_a_write_to_what_it_saved(falls_back):
    w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    use, write = (
        compile_to(lambda x: x * w, falls_back),
        compile_to(lambda x: x.mul_(2), falls_back),
    )
    keep = compile_to(lambda x: (x + w).exp(), falls_back)
    for lengths in LENGTHS:
        x, y = batch_of(lengths) * 2, batch_of(lengths) * 2
        results = use(x), y * w, keep(batch_of(lengths))
        x.mul_(2), write(y), results[2].detach().mul_(2)
        for result in results:
            # Torch fails to describe a jagged tensor in this error.
            with pytest.raises(RuntimeError, match=r"by an inplace operation|_nested_tensor_size"):
                result.values().sum().backward()
    for compiled in (use, write, keep):
        assert_served(compiled, falls_back)


def test_attributes_are_read_and_written():
    def fn(x):
        y = x * x.scale
        y.source, x.seen = getattr(x, "source", "nobody"), x.scale
        return y

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths, source in zip(LENGTHS, [None, "user", None], strict=True):
        x = batch_of(lengths)
        x.scale = torch.rand(())
        if source:
            x.source = source
        y = compiled(x)
        assert (y.source, x.seen) == (source or "nobody", x.scale)
        torch.testing.assert_close(y.values(), x.values() * x.scale)
    assert_served(compiled, False)


@pytest.mark.parametrize(("name", "value"), [("requires_grad", True), ("rows", 3)])
def test_an_attribute_that_a_plan_cannot_set_is_set_eagerly(name, value):
    x = batch_of((2, 3)) * 2
    with pytest.warns(pliant.FallbackWarning):
        pliant.compile(lambda x: setattr(x, name, value))(x)
    assert getattr(x, name) == value


def test_a_module_keeps_a_batch_in_an_attribute():
    class Remembers(torch.nn.Module):
        def forward(self, x):
            self.last = x * 2

    model = Remembers()
    compiled = pliant.compile(model, fullgraph=True)
    for lengths in LENGTHS:
        x = batch_of(lengths)
        compiled(x)
        torch.testing.assert_close(model.last.values(), x.values() * 2)
    assert_served(compiled, False)


@either_way
def test_a_write_casts_as_on_dense_rows(falls_back):
    compiled = compile_to(lambda x, first: assign(x, (slice(None), 0), first), falls_back)
    for lengths in LENGTHS:
        x = batch_of(lengths)
        compiled(x, torch.ones(len(lengths), 2, dtype=torch.int32))
        assert [row[0].tolist() for row in rows_of(x)] == [[1, 1]] * len(lengths)
    assert_served(compiled, falls_back)
    if falls_back:
        with pytest.raises(RuntimeError, match="cast"):
            compile_to(lambda x: torch.add(x, 0.5, out=x.long()), True)(x)
