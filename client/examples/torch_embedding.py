"""Tells which of WordNet's 45 categories a definition belongs to, such as animals or feelings.

Every word and pair of words has a row in a table, under a 64-bit hash, so there is no vocabulary to
build or agree on. The data is Princeton University's WordNet 3.0: apt install wordnet-base

gradkv run -n 4 -s 2 -- python torch_embedding.py
"""

import argparse
import functools
import hashlib
import itertools
import random
import re
from pathlib import Path

import torch

import gradkv
import gradkv.torch

CATEGORIES, DIM, GLOBAL_BATCH, HELD_OUT = 45, 32, 256, 5000


def read_wordnet() -> list[tuple[str, int]]:
    examples = []
    for part in ("noun", "verb", "adj", "adv"):
        for line in Path(f"/usr/share/wordnet/data.{part}").read_text().splitlines():
            if not line.startswith(" "):  # as the licence's lines do
                examples.append((line.partition("|")[2], int(line.split(" ", 2)[1])))
    random.Random(0).shuffle(examples)
    return examples


@functools.cache
def id_of(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest(), signed=True)


def encode(examples: list[tuple[str, int]]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The ids of all the texts' terms, where each text's begin, and the labels."""
    ids: list[int] = []
    offsets = []
    for text, _ in examples:
        words = re.findall(r"\w+", text.lower())
        offsets.append(len(ids))
        ids += map(id_of, [*words, *map(" ".join, itertools.pairwise(["^", *words]))])
    return torch.tensor(ids), torch.tensor(offsets), torch.tensor([label for _, label in examples])


parser = argparse.ArgumentParser(description="Classifies WordNet's definitions.")
parser.add_argument("--steps", type=int, default=1300)
args = parser.parse_args()
data = read_wordnet()
test, train = data[:HELD_OUT], data[HELD_OUT:]

with gradkv.open() as kv:
    # Most pairs of words come only once, and admit_after keeps those from taking a row.
    bag = gradkv.torch.EmbeddingBag(kv, "terms", DIM, optimizer="adagrad", lr=0.1, admit_after=4)
    head = torch.nn.Linear(DIM, CATEGORIES)
    optimizer = gradkv.torch.Optimizer(kv, head, optimizer="adam", lr=0.01)

    mine = itertools.cycle(train[kv.rank :: kv.size])
    for _ in range(args.steps):
        ids, offsets, labels = encode(list(itertools.islice(mine, GLOBAL_BATCH // kv.size)))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(bag(ids, offsets)), labels).backward()  # steps `bag`
        optimizer.step()

    if kv.rank == 0:
        ids, offsets, labels = encode(test)
        with torch.no_grad():
            accuracy = (head(bag(ids, offsets)).argmax(dim=1) == labels).float().mean()
        print(f"test accuracy {accuracy:.2%}; the table has {len(bag.table)} rows")
