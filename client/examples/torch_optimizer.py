"""Data-parallel training with no process group: AdamW runs in gradkv, under a cosine schedule.

gradkv run -n 4 -s 2 -- python torch_optimizer.py
"""

import torch
import torch_common

import gradkv
import gradkv.torch

args = torch_common.arguments()
with gradkv.open() as kv:
    saved = kv.restore()  # first, so that the model gets the checkpoint's weights from the job
    model = torch_common.new_model()
    optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adamw", lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    done = torch_common.load(saved, optimizer, schedule)
    for step, images, labels in torch_common.batches(kv, done, args.steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
        if args.checkpoint_every and step % args.checkpoint_every == 0:
            groups = optimizer.state_dict(moments=False)  # the job has the moments
            kv.checkpoint(torch_common.save(step, groups, schedule.state_dict()))
    torch_common.report(kv, model)
