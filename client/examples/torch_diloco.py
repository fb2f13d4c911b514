"""The training of torch_optimizer.py for slow links: ranks talk every 50 steps, in int8.

gradkv run -n 4 -s 1 -- python torch_diloco.py
"""

import torch
import torch_common

import gradkv
import gradkv.torch

steps = torch_common.steps()
with gradkv.open() as kv:
    model = torch_common.new_model()
    inner = torch.optim.AdamW(model.parameters(), lr=2e-3)
    optimizer = gradkv.torch.DiLoCo(kv, model, inner, every=50, codec="int8", pull_codec="int8")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for images, labels in torch_common.batches(kv, steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    optimizer.sync()
    torch_common.report(kv, model)
