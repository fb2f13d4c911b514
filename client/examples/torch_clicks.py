"""Predicts clicks from 13 numbers and 26 categorical features, each with a table of its own.

The clicks are made up, in the shape of an advertiser's log: a few ids of a feature are common and
most are rare, some features have several ids, and each id has a hidden effect on the odds.

gradkv run -n 4 -s 2 -- python torch_clicks.py
"""

import argparse
from typing import NamedTuple

import torch
from torch import nn

import gradkv
import gradkv.torch

NUMBERS, FEATURES, DIM, GLOBAL_BATCH = 13, [f"c{i}" for i in range(26)], 8, 512


class Batch(NamedTuple):
    numbers: torch.Tensor
    bags: dict[str, tuple[torch.Tensor, torch.Tensor]]  # the ids, and where each sample's begin
    clicked: torch.Tensor


def make_batch(samples: int, dice: torch.Generator) -> Batch:
    numbers = torch.randn(samples, NUMBERS, generator=dice)
    log_odds, bags = numbers[:, 0] / 2 - 1, {}
    for i, name in enumerate(FEATURES):
        vocabulary, length = 10 ** (1 + i % 6), 3 if i % 5 == 0 else 1
        ids = (vocabulary ** torch.rand(samples, length, generator=dice)).long()
        log_odds += torch.sin(ids * (i + 1.0)).mean(dim=1) / 2
        bags[name] = ids.flatten(), torch.arange(samples) * length
    return Batch(numbers, bags, torch.bernoulli(log_odds.sigmoid(), generator=dice))


class ClickModel(nn.Module):
    def __init__(self, kv: gradkv.Store) -> None:
        super().__init__()
        self.bags = gradkv.torch.EmbeddingBagCollection(
            kv, {name: {"dim": DIM} for name in FEATURES}, optimizer="adagrad", lr=0.05
        )
        width = NUMBERS + DIM * len(FEATURES)
        self.top = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        joined = torch.cat([batch.numbers, *self.bags(batch.bags).values()], dim=1)
        log_odds: torch.Tensor = self.top(joined)
        return log_odds.squeeze(1)


def auc(scores: torch.Tensor, clicked: torch.Tensor) -> float:
    """How often a click has a higher score than a sample without one."""
    return float((scores[clicked == 1, None] > scores[clicked == 0]).float().mean())


parser = argparse.ArgumentParser(description="Predicts made-up clicks.")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

with gradkv.open() as kv:
    torch.manual_seed(0)
    model = ClickModel(kv)
    optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adam", lr=0.003)
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(each, args.steps)
        for each in (optimizer, model.bags.optimizer)
    ]

    dice = torch.Generator().manual_seed(1 + kv.rank)
    following = make_batch(GLOBAL_BATCH // kv.size, dice)
    for _ in range(args.steps):
        batch, following = following, make_batch(GLOBAL_BATCH // kv.size, dice)
        model.bags.prefetch(following.bags)
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.clicked)
        loss.backward()  # this also updates the tables
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()

    if kv.rank == 0:
        test = make_batch(4000, torch.Generator().manual_seed(0))
        with torch.no_grad():
            area = auc(model(test), test.clicked)
        rows = sum(len(table) for table in model.bags.tables.values())
        print(f"test AUC {area:.3f}; the tables have {rows} rows")
