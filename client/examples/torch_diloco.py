"""The training of torch_optimizer.py for slow links: ranks talk every 50 steps, in int8.

gradkv run -n 4 -s 1 -- python torch_diloco.py
"""

import torch
import torch_common

import gradkv
import gradkv.torch

args = torch_common.arguments()
with gradkv.open() as kv:
    saved = kv.restore()  # first, so that the outer steps go on from the checkpoint's weights
    model = torch_common.new_model()
    inner = torch.optim.AdamW(model.parameters(), lr=2e-3)
    optimizer = gradkv.torch.DiLoCo(kv, model, inner, every=50, codec="int8", pull_codec="int8")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    done = torch_common.load(saved, model, optimizer, schedule)
    for step, images, labels in torch_common.batches(kv, done, args.steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
        if args.checkpoint_every and step % args.checkpoint_every == 0:
            # Each rank has a model and an inner optimizer of its own.
            kv.checkpoint(torch_common.save(step, model, optimizer, schedule), range(kv.size))
    optimizer.sync()
    torch_common.report(kv, model)
