"""Unmodified transformers models at tiny sizes, and the demo."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

import pliant
from harness import assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}


def batch(rows, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (rows, 1))).long()
    return {"input_ids": torch.randint(1, 50, (rows, length)) * mask, "attention_mask": mask}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_bert_compiles_once(mode):
    model = transformers.BertModel(transformers.BertConfig(intermediate_size=48, **SIZES)).eval()
    compiled = pliant.compile(model, fullgraph=True)
    for shape in [(3, 7), (1, 20), (5, 2), (1, 1)]:
        inputs = batch(*shape)
        with mode():
            got, want = compiled(**inputs), model(**inputs)
        assert_same(got, want, 1e-5)
        if got.pooler_output.requires_grad:
            ours, theirs = (
                torch.autograd.grad(out.pooler_output.sum(), list(model.parameters()))
                for out in (got, want)
            )
            assert_same(ours, theirs, 1e-4)
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def images(sides):
    return [{"pixel_values": torch.randn(n, 3, *sides[n % len(sides)])} for n in (3, 1, 4)]


def texts():
    return [batch(*shape) for shape in [(3, 7), (1, 20), (5, 2), (1, 1)]]


VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "roberta": ({"intermediate_size": 48, **SIZES}, texts),
    "gpt2": (SIZES, texts),
    "vit": ({"image_size": 32, "patch_size": 8, **VISION}, lambda: images([(32, 32)])),
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
        lambda: images([(32, 32), (45, 20), (17, 64)]),
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_other_architectures_compile_once(name):
    sizes, inputs = ARCHITECTURES[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    compiled = pliant.compile(model.eval(), fullgraph=True)
    for arguments in inputs():
        assert_same(compiled(**arguments)[0], model(**arguments)[0], 1e-5)
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("llama", {"intermediate_size": 48, "num_key_value_heads": 2}), ("gpt2", {})],
)
def test_generate_with_a_cache(name, sizes):
    config = transformers.AutoConfig.for_model(name, pad_token_id=0, **SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    compiled = pliant.compile(model, fullgraph=True)
    for shape in [(2, 5), (3, 9)]:
        ids = torch.randint(3, 50, shape)
        mask = (torch.arange(shape[1]) >= torch.arange(shape[0])[:, None]).long()
        options = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
        assert_same(compiled.generate(ids, **options), model.generate(ids, **options))
    assert pliant.stats(compiled).compiles == 2


def output_of(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return capsys.readouterr().out


def test_training_follows_eager_step_for_step(capsys, monkeypatch):
    assert "all 40 steps agree; compile count: 1" in output_of("train.py", capsys, monkeypatch)


def test_the_jagged_recommender_learns(capsys, monkeypatch):
    output = output_of("recommender.py", capsys, monkeypatch)
    first, last = map(float, re.search(r"from (\S+) to (\S+)", output).groups())
    assert last < first / 3
    assert output.endswith("compile count: 1\n")


def test_the_demo(capsys, monkeypatch):
    assert output_of("demo.py", capsys, monkeypatch).count("compile count: 1, for 8 shapes") == 2
