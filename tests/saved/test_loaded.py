"""A loaded model gives eager's results, or says why it cannot."""

import collections
import contextlib
import dataclasses
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nested import nested_tensor, nested_tensor_from_jagged

import pliant
import random_programs
import version1
from harness import assert_same, randn, twin
from reloading import reloaded

VERSION1 = Path(__file__).parents[1] / "format/version1.pliant"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def loaded(fn, *calls, **options):
    compiled = pliant.compile(fn, fullgraph=True, **options)
    for args in calls:
        compiled(*args)
    return reloaded(compiled)


def serves(model, fn, *calls):
    for args in calls:
        ours, theirs = twin(args), twin(args)
        assert_same((model(*ours), ours), (fn(*theirs), theirs), 1e-4)


def jagged(*lengths, dtype=torch.long):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(dtype)
    return nested_tensor_from_jagged(randn(sum(lengths), 4), offsets)


def small_bert():
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()


def padded_text(rows, length):
    mask = torch.arange(length) <= torch.arange(rows)[:, None]
    return {"input_ids": torch.randint(50, (rows, length)), "attention_mask": mask.long()}


def plain(value):
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [value.values(), value.offsets()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return vars(value) if hasattr(value, "sign") else value


@pytest.mark.parametrize("size", [3, 1, 8])
def test_the_file_of_version_1_loads_for_ever(size):
    model, eager = pliant.load(VERSION1), version1.Everything()
    for (args, kwargs), (same, _) in zip(version1.calls(size), version1.calls(size), strict=True):
        want = pliant.compile(eager) if args[0] == "rows" else eager  # eager lacks this attention
        got, want = plain(model(*args, **kwargs)), plain(want(*same, **kwargs))
        for result in (got, want):
            if isinstance(result, dict) and "sign" in result:
                assert result.pop("sign") == (
                    "positive" if args[1]["bounds"][0] > 0 else "negative"
                )
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("cpu", ["x86-64", "haswell"])
def test_a_process_with_other_vectors_and_none_of_the_python_serves(tmp_path, cpu):
    bert, batches = small_bert(), [padded_text(3, 7), padded_text(1, 1), padded_text(6, 20)]
    compiled = pliant.compile(bert, fullgraph=True)
    for batch in batches[:2]:  # its attention branches on whether there is one token
        compiled(**batch)
    pliant.save(compiled, tmp_path / "bert.pliant")
    torch.save([(batch, dict(bert(**batch))) for batch in batches], tmp_path / "answers.pt")
    program = """if True:
        import sys, pliant, torch
        model = pliant.load("bert.pliant")
        for batch, want in torch.load("answers.pt"):
            got = model(**dict(reversed(batch.items())))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
            assert got.pooler_output is got[1:][0] and got.attentions is None
        assert "transformers" not in sys.modules"""
    environment = os.environ | {"_PLIANT_TEST_CPU": cpu}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def test_it_runs_the_plan_of_the_compiled_function():
    layer = nn.Linear(8, 8)

    def pooled(x, mask):
        heads = layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None, :])
        return (layer(y.transpose(1, 2).flatten(2)).tanh() * mask[..., None]).sum(1)

    def batch(rows, length):
        return randn(rows, length, 8), torch.arange(length) <= torch.arange(rows)[:, None]

    def plan(model):
        return [line for line in pliant.explain(model).splitlines() if "kernel " in line]

    compiled = pliant.compile(pooled, fullgraph=True)
    compiled(*batch(4, 9))
    model = reloaded(compiled)
    serves(model, pooled, batch(7, 30), batch(1, 1), batch(0, 3))
    assert plan(model) == plan(compiled) != []


def test_padding_is_left_out_as_it_was():
    bert, batch = small_bert(), padded_text(6, 40)
    compiled = pliant.compile(bert, fullgraph=True, zero_padding=True)
    compiled(**padded_text(4, 9))
    model = reloaded(compiled)
    want = bert(**batch).last_hidden_state * batch["attention_mask"][..., None]
    assert_same(model(**batch).last_hidden_state, want, 1e-4)
    assert "21 of 240 tokens were computed" in pliant.explain(model)


def test_each_branch_that_was_seen_is_served_and_another_is_named():
    def steps(x):
        if x.sum() > 10:
            return x.log()
        if x.size(0) > 4:
            return x[x > 0]
        return -x

    model = loaded(steps, [torch.full((3,), 5.0)], [-torch.ones(6)])
    serves(model, steps, [torch.full((9,), 2.0)], [randn(7)], [torch.full((1,), 11.0)])
    line = steps.__code__.co_firstlineno + 3
    with pytest.raises(pliant.GuardError, match=rf"(?s)model.pliant.*:{line}: .*x.size\(0\) is 2"):
        model(torch.ones(2))
    with pytest.raises(pliant.GuardError, match=rf"test_loaded.py:{line - 2}: .* should hold"):
        loaded(steps, [torch.full((3,), 5.0)])(torch.ones(3))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "should be 2 positional and mode, and are 0 positional"),
        ((randn(2, 3).double(), 1.0), {"mode": "sum"}, "x.dtype should be float32, and is float64"),
        ((randn(3), 1.0), {"mode": "sum"}, r"x.dim\(\) should be 2, and is 1"),
        ((randn(2, 4), 1.0), {"mode": "sum"}, r"eager would raise.*x.size\(1\) is 4"),
        ((randn(2, 3), 1), {"mode": "sum"}, "scale should be a float, and is 1"),
        ((randn(2, 3), 1.0), {"mode": "max"}, "mode should be 'sum', and is 'max'"),
        ((randn(2, 3), 1.0), {"mode": "\udce9"}, "mode should be 'sum'"),
        (([1.0], 1.0), {"mode": "sum"}, "x should be a tensor, and is a list"),
        ((jagged(1, 2), 1.0), {"mode": "sum"}, "x should be a tensor, and is a jagged tensor"),
        ((randn(2, 3).to_sparse(), 1.0), {"mode": "sum"}, "x should be a plain dense tensor"),
        ((randn(2, 3).to("meta"), 1.0), {"mode": "sum"}, "x should be a plain dense tensor"),
    ],
)
def test_a_call_that_fits_no_trace_names_the_guard(args, kwargs, message):
    weight = nn.Parameter(randn(3, 2))
    compiled = pliant.compile(lambda x, scale, mode: getattr(x @ weight * scale, mode)())
    compiled(randn(5, 3), 0.5, mode="sum")
    with pytest.raises(pliant.GuardError, match=message):
        reloaded(compiled)(*args, **kwargs)


def test_the_order_of_keywords_counts_only_where_the_function_sees_it():
    compiled = pliant.compile(lambda *, a, b, **rest: torch.cat([a, b, *rest.values()]))
    a, b, c, d = randn(4, 2)
    compiled(a=a, b=b, c=c, d=d)
    model = reloaded(compiled)
    assert_same(model(c=c, b=b, d=d, a=a), torch.cat([a, b, c, d]))
    with pytest.raises(pliant.GuardError, match="a, b, c, d, and are 0 positional and a, b, d, c"):
        model(a=a, b=b, d=d, c=c)


def test_modes_are_guarded_and_gradients_refused():
    linear, x = nn.Linear(3, 2), randn(4, 3)
    compiled = pliant.compile(linear)
    with torch.autocast("cpu"):
        compiled(x)
        serves(model := reloaded(compiled), linear, [randn(7, 3)])
    with pytest.raises(pliant.GuardError, match=r"autocast to bf16\), and is .*no autocast"):
        model(x)
    with torch.enable_grad():
        compiled(x)
        model = reloaded(compiled)
        assert not model(x).requires_grad
        with pytest.raises(pliant.GuardError, match="input requires a gradient"):
            model(x.requires_grad_())
    serves(model, linear, [x], [randn(0, 3)])
    with torch.inference_mode():
        assert_same(model(x + 1), linear(x + 1))


def test_an_invalid_index_raises_and_leaves_the_arguments_alone():
    def bump(x, ids):
        x += 1
        return x[ids]

    model, x = loaded(bump, [randn(4), torch.tensor([1])]), torch.zeros(3)
    with pytest.raises(pliant.GuardError, match="eager would raise"):
        model(x, torch.tensor([3]))
    assert not x.any()
    with pytest.raises(torch.linalg.LinAlgError):
        loaded(torch.linalg.inv, [torch.eye(3)])(torch.zeros(2, 2))


@pytest.mark.parametrize(
    "captured", [lambda x: x, torch.t, lambda x: x[:, 1:], lambda x: x[:1].expand(5, 6)]
)
def test_any_strides_are_served(captured):
    def scaled(x, y):
        return x, (x * y).cumsum(1).flatten()

    model = loaded(scaled, [captured(randn(5, 6)), captured(randn(5, 6))])
    for x in (randn(3, 4), randn(4, 3).t(), randn(6, 9)[::2, 1::2], randn(1, 4), randn(0, 4)):
        serves(model, scaled, [x, randn(4).expand(x.shape)])
        assert model(x, x.clone())[0] is x


def test_a_size_that_decides_only_strides_needs_no_trace():
    def rotated(q, c):
        return q.transpose(1, 2) * c[:, None]

    model = loaded(rotated, [randn(4, 9, 2, 8), randn(1, 9, 8)])
    serves(model, rotated, *([randn(n, m, 2, 8), randn(1, m, 8)] for n in (1, 3) for m in (1, 5)))
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2), nn.Flatten())
    model = loaded(network, [randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last)])
    serves(model, network, [randn(1, 3, 1, 1)], [randn(3, 3, 1, 4)], [randn(0, 3, 2, 2)])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1).reshape(-1).neg_(),
        lambda x: x.as_strided((2,), (1,)) + 0,
        lambda x: torch.as_strided_copy(x, (2,), (1,)),
        lambda x: x * x.is_contiguous(),
        lambda x: x.to(memory_format=torch.contiguous_format) + 0,
        lambda x: x.contiguous(),
        lambda x: x[0],
        lambda x: x.add_(1),
        F.dropout,
    ],
)
def test_other_strides_are_refused_where_they_would_show(fn):
    model = loaded(fn, [randn(3, 4)])
    assert model(randn(5, 2)).shape == fn(randn(5, 2)).shape
    with pytest.raises(pliant.GuardError, match="stride"):
        model(randn(4, 3).t())


def test_written_arguments_may_not_overlap():
    model = loaded(lambda x, y: x.add_(1) + y, [randn(3), randn(3)])
    with pytest.raises(pliant.GuardError, match="share no memory"):
        model(x := randn(4), x)


def test_grad_mode_is_guarded_where_it_shows():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    for fn in (lambda x: encoder(x, None, padding), lambda x: x * torch.is_grad_enabled()):
        compiled = pliant.compile(fn, fullgraph=True)
        with torch.enable_grad():
            with_gradients = compiled(x).detach()
        with pytest.raises(pliant.GuardError, match=r"grad mode.*, and is .*no_grad"):
            reloaded(compiled)(x)
        without = compiled(x)
        model = reloaded(compiled)
        assert not torch.allclose(with_gradients, without)
        assert_same([model(x), torch.enable_grad()(model)(x)], [without, with_gradients])
    with pytest.raises(pliant.GuardError, match="x should have requires_grad=False"):
        loaded(lambda x: x * x.requires_grad, [x])(randn(2, 3, 8, grad=True))


def test_offsets_are_not_narrowed_where_that_would_show():
    model = loaded(lambda x: x.offsets() * 2**30, [jagged(1, 2, dtype=torch.int32)])
    with pytest.raises(pliant.GuardError, match="should be int32"):
        model(jagged(2, 3))


def test_numpy_scalars_are_numbers():
    def shifted(x, n, scale):
        return x[n:] * scale, n + 1

    model = loaded(shifted, [randn(5), 1, 0.5])
    assert_same(model(x := randn(7), np.int32(2), np.float32(3)), shifted(x, 2, 3.0))
    narrow = loaded(shifted, [randn(5), np.int64(1), np.float64(0.1)])
    serves(narrow, shifted, [randn(7), np.int64(3), np.float64(0.3)])
    with pytest.raises(pliant.GuardError, match=r"n should be a numpy.int64"):
        narrow(x, 3, 0.3)


@pytest.mark.parametrize("traced", [torch.int32, torch.int64])
def test_jagged_batches_with_any_offsets(traced):
    linear = nn.Linear(4, 3)

    def pooled(x):
        return linear(x).relu(), linear(x).sum(1)

    model = loaded(pooled, [jagged(2, 5, dtype=traced)])
    for lengths in ([3, 0, 7], [1], [0, 0], []):
        for dtype in (torch.int32, torch.int64):
            tokens, sums = model(x := jagged(*lengths, dtype=dtype))
            rows = linear(x.values()).split(lengths)
            assert tokens.offsets() is x.offsets() and tokens.shape[1] == x.shape[1]
            assert_same(tokens.values(), linear(x.values()).relu())
            assert_same(list(sums), [row.sum(0) for row in rows])
    with pytest.raises(RuntimeError, match=r"test_loaded.py"):
        model(nested_tensor_from_jagged(randn(3, 4), torch.tensor([0, 9])))


def test_jagged_extremes_are_as_in_eager():
    def padded(x):
        return x.to_padded_tensor(0.0), x * 2

    def listed(*lengths):
        return nested_tensor([randn(n, 4) for n in lengths], layout=torch.jagged)

    model = loaded(padded, [listed(2, 3)])
    dense, doubled = model(x := listed(1, 6, 4))
    assert_same([dense, doubled.to_padded_tensor(0.0) / 2], [x.to_padded_tensor(0.0)] * 2)
    with pytest.raises(pliant.GuardError, match="max_seqlen of x should be a tensor"):
        model(jagged(1, 2))


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    note: str = ""


def test_structures_of_arguments_and_results():
    def mixed(batch, point, table):
        total = batch.ids + point.x * table["scale"] + sum(table["parts"])
        best = total.max(0)
        return {"batch": Batch(total, "done"), 2: [best, total.shape, None, -0.0], "same": table}

    def arguments(n, parts=2):
        return Batch(randn(n)), Point(randn(n), 0), {"scale": n, "parts": [randn(n)] * parts}

    model, given = loaded(mixed, arguments(3)), arguments(5)
    got, want = model(*given), mixed(*given)
    assert got["same"] is given[2] and got["batch"].note == "done"
    assert_same([got["batch"].ids, got[2][0].indices], [want["batch"].ids, want[2][0].indices])
    assert repr(got[2][1:]) == "[torch.Size([5]), None, -0.0]"
    with pytest.raises(pliant.GuardError, match="should be of length 2, and is of length 3"):
        model(*arguments(5, parts=3))
    with pytest.raises(pliant.GuardError, match=r"a Point\(x, y\), and is a Point\(y, x\)"):
        model(given[0], collections.namedtuple("Point", "y x")(*given[1]), given[2])


def test_identity_of_arguments_is_guarded():
    def compare(x, y):
        return x + 1 if x is y else x - y

    x, y = randn(3), randn(3)
    serves(loaded(compare, [x, x], [x, y]), compare, [y, y], [y, x])
    with pytest.raises(pliant.GuardError, match="distinct"):
        loaded(compare, [x, y])(x, x)
    with pytest.raises(pliant.GuardError, match="the same object"):
        loaded(compare, [x, x])(x, y)


def test_draws_are_eagers_whichever_trace_is_tried_first():
    def noisy(x):
        y = F.dropout(x, 0.5)
        return y if y.sum() > 0 else -y

    model = loaded(noisy, [torch.ones(64)], [-torch.ones(64)])
    results = []
    for function in (model, noisy):
        torch.manual_seed(3)
        results.append([function(-torch.ones(99)), torch.rand(2)])
    assert_same(*results)


def test_threads_share_a_model():
    network = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).requires_grad_(False)
    model, worst = loaded(network, [randn(3, 16)]), []

    def work(rows):
        x = randn(rows, 16)
        worst.append(max((model(x) - network(x)).abs().max() for _ in range(50)))

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (1, 7, 300, 41)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(worst) == 4 and max(worst) < 1e-5


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
def test_random_programs_come_through_a_file():
    count, served = (3000 if os.environ.get("PLIANT_TEST_ALL") else 120), 0
    for seed in range(count):
        rng, scope = random.Random(seed), {"torch": torch, "F": F}
        exec(source := random_programs.program(rng), scope)
        fn, calls = scope["fn"], []
        compiled = pliant.compile(fn)
        for _ in range(6):
            args = random_programs.arguments(rng, False, random_programs.SIZES)
            if random_programs.eager_can_run(fn, args):
                calls.append(args)
        for args in calls[:2]:
            compiled(*twin(args))
        if not calls or pliant.stats(compiled).eager_calls:
            continue
        model = reloaded(compiled)
        for i, args in enumerate(calls):
            sides = []
            for function, given in ((fn, twin(args)), (model, twin(args))):
                torch.manual_seed(1)
                with contextlib.suppress(*([pliant.GuardError] if i >= 2 else [])):
                    sides.append((function(*given), given))
            if len(sides) == 2:
                torch.testing.assert_close(*sides, equal_nan=True, msg=source)
                served += i >= 2
    assert served > count
