"""Whole programs on a GPU, each on one compile."""

import copy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nested import nested_tensor_from_jagged as from_jagged

import jagged_ops
import pliant
from gpu_kit import DEVICE, counting_waits, randint, randn
from harness import assert_same, tensors
from jagged_kit import offsets_of, rows_of

with mock.patch.object(sys, "path", [str(Path(__file__).parents[3] / "examples"), *sys.path]):
    import demo

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
SHAPES = [(3, 7), (1, 20), (5, 2), (1, 1)]


def batch(rows, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (rows, 1))).long().to(DEVICE)
    return {"input_ids": randint(50, rows, length) * mask, "attention_mask": mask}


def assert_one_compile(compiled):
    stats = pliant.stats(compiled)
    assert (stats.compiles, stats.eager_calls) == (1, 0), pliant.explain(compiled)


def bert(**options):
    config = transformers.BertConfig(intermediate_size=48, **SIZES, **options)
    return transformers.BertModel(config).to(DEVICE)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 8e-3), (torch.bfloat16, 6e-2)]
)
@torch.inference_mode()
def test_bert(dtype, tolerance):
    model = bert().to(dtype).eval()
    compiled = pliant.compile(model, fullgraph=True)
    for shape in SHAPES:
        inputs = batch(*shape)
        assert_same(compiled(**inputs), model(**inputs), tolerance)
    with counting_waits() as waits:
        compiled(**inputs)
    assert waits.count == 0
    assert_one_compile(compiled)


def test_berts_gradients_with_dropout():
    model = bert().train()
    compiled = pliant.compile(model, fullgraph=True)
    for shape in SHAPES:
        inputs, found = batch(*shape), []
        for function in (compiled, model):
            torch.manual_seed(1)
            loss = function(**inputs).pooler_output.square().sum()
            found.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
        assert_same(*found, 1e-4)
    assert_one_compile(compiled)


@torch.no_grad()
def test_torchs_encoder_with_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    compiled = pliant.compile(copy.deepcopy(model).to(DEVICE), fullgraph=True)
    for shape in SHAPES[:3]:
        x, padding = randn(*shape, 8), batch(*shape)["attention_mask"] == 0
        want = model(x.cpu(), src_key_padding_mask=padding.cpu())
        assert_same(compiled(x, src_key_padding_mask=padding).cpu(), want, 1e-4)
    assert_one_compile(compiled)


def test_generate_with_a_cache():
    config = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=2, **SIZES)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    compiled = pliant.compile(model, fullgraph=True)
    for shape in [(2, 5), (3, 9)]:
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, **batch(*shape)}
        assert_same(compiled.generate(**options), model.generate(**options))
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (2, 0)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}], ids=str)
def test_a_training_step_with_its_optimizer(options):
    layers = [nn.Embedding(20, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout()]
    first = nn.Sequential(*layers, nn.Linear(16, 20)).to(DEVICE)
    models = [first, copy.deepcopy(first)]

    def step(model, optimizer, ids):
        loss = F.cross_entropy(model(ids[:-1]), ids[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    compiled = pliant.compile(step, fullgraph=True)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3, **options) for m in models]
    for turn, n in enumerate((9, 30, 2, 300, 17)):
        ids, losses = randint(20, n), []
        # The first step makes the optimizer's state.
        for function, *state in zip(
            (compiled if turn else step, step), models, optimizers, strict=True
        ):
            torch.manual_seed(turn)
            losses.append(function(*state, ids))
        assert_same(*losses, 1e-5)
    assert_same(*(model.state_dict() for model in models), 1e-5)
    assert_one_compile(compiled)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_the_jagged_encoder_equals_the_padded_one_and_waits_once(dtype, tolerance):
    model = demo.Encoder().to(DEVICE, dtype)
    compiled = pliant.compile(model, fullgraph=True)
    for turn, lengths in enumerate([(3, 9, 2), (1,), (17, 1, 1, 6)]):
        ids = randint(99, sum(lengths)) + 1
        padded = nn.utils.rnn.pad_sequence(list(ids.split(lengths)), batch_first=True)
        jagged, found = from_jagged(ids, offsets_of(lengths).to(DEVICE)), []
        for function, given in ((model, padded), (compiled, jagged)):
            with counting_waits() as waits:
                pooled = function(given)
                gradients = torch.autograd.grad(pooled.sin().mean(), list(model.parameters()))
            found.append((pooled, gradients))
        assert_same(*found, tolerance)
        assert turn == 0 or waits.count == 1
    assert_one_compile(compiled)


@pytest.mark.parametrize("kind", ["plain", "holes"])
@pytest.mark.parametrize("name", jagged_ops.OPS)
def test_a_jagged_op_means_its_rows(name, kind, monkeypatch):
    fn, width = jagged_ops.OPS[name], jagged_ops.WIDTH
    monkeypatch.setattr(jagged_ops, "TABLE", jagged_ops.TABLE.to(DEVICE))
    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [
        (3, 5, 2),
        (40, 1),
        *([(0, 2, 0), ()] if name in jagged_ops.ANY_LENGTH else []),
    ]:
        host, leaf = jagged_ops.batch(lengths, kind)
        leaf = leaf.detach().to(DEVICE).requires_grad_()
        holes = host.lengths().to(DEVICE) if kind == "holes" else None
        x = from_jagged(leaf, host.offsets().to(DEVICE), holes)
        w = randn(len(lengths), width, width, dtype=torch.float64, grad=True)
        got = [list(row) for row in zip(*map(rows_of, tensors(compiled(x, w))), strict=True)]
        want = [
            [y[0] for y in tensors(fn(row[None], w[i, None]))] for i, row in enumerate(rows_of(x))
        ]
        for rows in (got, want):
            loss = sum((y.sin().sum() for y in tensors(rows)), leaf.sum() + w.sum())
            rows += torch.autograd.grad(loss, [leaf, w], retain_graph=True)
        torch.testing.assert_close(got, want)
    assert_one_compile(compiled)


def test_bad_offsets_raise_and_leave_the_gpu_usable():
    compiled = pliant.compile(lambda values, offsets: from_jagged(values, offsets).sum(1))
    values = randn(5, 2)
    for middle in (2, 7, 3):
        offsets = torch.tensor([0, middle, 5], device=DEVICE)
        if middle > 5:
            with pytest.raises(RuntimeError, match="row 0 of a jagged tensor ends at 7"):
                compiled(values, offsets)
        else:
            assert_same(compiled(values, offsets)[1], values[middle:].sum(0))


def test_the_benchmark_gives_a_row(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import gpu

    with warnings.catch_warnings():
        row = gpu.measure("small_tensors", DEVICE.type, peer=lambda program: program)
    assert row.startswith("| small_tensors |") and row.endswith("| 1 |")
