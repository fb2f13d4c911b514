"""distilgpt2 in training, with f32 masters and bf16 weights. As a program, it downloads it."""

import copy
from pathlib import Path

import torch
import transformers

NAME = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 64
TEXT = Path(__file__).parents[2] / "docs" / "dev" / "architecture.md"


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        tokens = tokenizer(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
        self._passages = torch.tensor(tokens).unfold(0, LENGTH, 1)
        self._masters = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
        self._optimizer = torch.optim.AdamW(self._masters.parameters(), fused=True)
        self._served = copy.deepcopy(self._masters).bfloat16()
        self.weights: dict[str, torch.Tensor] = self._served.state_dict()

    def step(self, rate: float) -> None:
        batch = self._passages[torch.randint(len(self._passages), (BATCH,))]
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        self._masters(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._served.load_state_dict(self._masters.state_dict())


if __name__ == "__main__":
    transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
