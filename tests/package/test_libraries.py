"""Each recipe of docs/libraries.md gives eager's result, from compiled code."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import pliant

PAGE = (Path(__file__).parents[2] / "docs/libraries.md").read_text()
RECIPES = dict(re.findall(r"^## (\S+)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


def llama(folder):
    config = transformers.LlamaConfig(**SMALL, num_attention_heads=4, pad_token_id=0)
    prompts = torch.randint(3, 50, (2, 6))
    prompts[1, :2] = 0
    model = transformers.LlamaForCausalLM(config).eval()
    return {"model": model, "prompts": prompts, "mask": prompts.ne(0).long()}


def training(folder):
    model = llama(folder)["model"].train()
    rows = [{"input_ids": torch.randint(3, 50, (3 + 5 * i % 7,))} for i in range(11)]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=3,
        activation_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    return {
        "model": model,
        "rows": rows,
        "collate": collate,
        "arguments": arguments,
        "optimizer": torch.optim.SGD(model.parameters(), 0.5),
        "batches": [collate(rows[start:end]) for start, end in ((0, 3), (3, 7), (7, 9))],
    }


def embedding(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(**SMALL, num_attention_heads=4)
    transformers.BertModel(config).save_pretrained(folder)
    return {"name": str(folder), "texts": ["a b", "c", "a a b c b", "b c c", "a b c a b c a"]}


def fitting(folder):
    import lightning

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 3), nn.GELU())
            self.decoder = nn.Linear(3, 8)

        def training_step(self, x, index):
            loss = (self.decoder(self.encoder(x)) - x).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return {
        "model": Autoencoder(),
        "trainer": lightning.Trainer(max_epochs=2, **dict.fromkeys(quiet, False)),
        "loader": torch.utils.data.DataLoader(torch.randn(13, 8), batch_size=4),
    }


def drawing(folder):
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return {"pipeline": diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())}


# What each recipe takes as given, and the module that it uses.
SETTINGS = {
    "transformers": (llama, "transformers"),
    "Trainer": (training, "transformers"),
    "peft": (llama, "peft"),
    "accelerate": (training, "accelerate"),
    "sentence-transformers": (embedding, "sentence_transformers"),
    "Lightning": (fitting, "lightning"),
    "diffusers": (drawing, "diffusers"),
    "torchao": (llama, "torchao.quantization"),
}


def follow(title, compile_model, folder):
    given, module = SETTINGS[title]
    importlib.import_module(module)
    package = module.partition(".")[0]
    torch.manual_seed(0)
    names = given(folder)
    names |= {"pliant": SimpleNamespace(compile=compile_model), package: __import__(package)}
    exec(RECIPES[title], names)
    return names["result"]


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, tmp_path):
    made = []

    def compile_model(model, **options):
        made.append(pliant.compile(model, **options))
        return made[-1]

    wanted = follow(title, lambda model, **options: model, tmp_path)
    torch.testing.assert_close(follow(title, compile_model, tmp_path), wanted, rtol=1e-4, atol=1e-5)
    stats = pliant.stats(*made)
    assert stats.calls > 0 and stats.eager_calls == 0 and 1 <= stats.compiles <= 2, stats
