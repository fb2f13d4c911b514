"""The `task` of the recipes: a tiny language model, which records each rank's every step."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradkv.torch

WORDS, WIDTH = 50, 64

_texts = torch.randint(WORDS, (64, 12), generator=torch.Generator().manual_seed(0))
dataset = [{"input_ids": text, "labels": (text + 1) % WORDS} for text in _texts]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        self.register_buffer("gain", torch.tensor(0.5))

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + self.gain * layer(hidden).tanh()
        return {"loss": nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), labels)}


def new_model():
    torch.manual_seed(0)
    return Model()


def adamw(model):
    if os.environ["TASK_OPTIMIZER"] == "torch":
        return torch.optim.AdamW(model.parameters())
    kv = gradkv.open(rank=dist.get_rank(), size=dist.get_world_size())
    return gradkv.torch.Optimizer(kv, model, optimizer="adamw")


if lightning := sys.modules.get("lightning"):

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True)
            assert len(self.all_gather(batch["labels"][:, 0])) == 2

        def configure_optimizers(self):
            return adamw(self)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(dataset, batch_size=8, num_workers=1)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(dataset[:16], batch_size=4)


_steps = []


def _record(optimizer, *_):
    kv = getattr(dist.group.WORLD, "kv", None)
    held = [p.detach() for group in optimizer.param_groups for p in group["params"]]
    own = [p.to_local() if isinstance(p, DTensor) else p for p in held]
    _steps.append(
        {
            "group": (
                str(dist.get_backend()),
                kv and kv.mode,
                len(dist.distributed_c10d._world.pg_map),
            ),
            "sent": kv.bytes_sent if kv else 0,
            "weights": torch.cat([p.flatten() for p in own]),
        }
    )
    torch.save(_steps, f"steps-{dist.get_rank()}.pt")


register_optimizer_step_post_hook(_record)
