"""Embed real text with all-MiniLM-L6-v2, whose weights (90 MB) come from huggingface.co."""

from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from measure import Batch, compare, mean_pool, text_batches

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class SentenceEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, **tokens: Tensor) -> Tensor:
        return mean_pool(self.bert(**tokens).last_hidden_state, tokens["attention_mask"])


def tokenized() -> list[Batch]:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [tokenizer(texts, padding=True, return_tensors="pt") for texts in text_batches()]


if __name__ == "__main__":
    compare(SentenceEncoder().eval(), tokenized())
