"""Data-parallel training with no process group: AdamW runs in gradkv, under a cosine schedule.

gradkv run -n 4 -s 2 -- python torch_optimizer.py
"""

import torch
import torch_common

import gradkv
import gradkv.torch

steps = torch_common.steps()
with gradkv.open() as kv:
    model = torch_common.new_model()
    optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adamw", lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for images, labels in torch_common.batches(kv, steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    torch_common.report(kv, model)
