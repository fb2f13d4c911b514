"""The training of torch_optimizer.py for slow links: ranks talk every 50 steps, in int4.

gradkv run -n 4 -s 1 -- python torch_diloco.py

With servers of your own and -o on_loss=continue, more workers may be started at any time.
"""

import torch
import torch_common

import gradkv
import gradkv.torch

args = torch_common.arguments()
with gradkv.open() as kv:
    saved = kv.restore()  # first, so that the outer steps go on from the checkpoint's weights
    model = torch_common.new_model()
    inner = torch.optim.AdamW(model.parameters())
    optimizer = gradkv.torch.DiLoCo(
        kv, model, inner, every=50, fragments=2, overlap=2, codec="int4", pull_codec="int4"
    )
    torch_common.load(saved, model, optimizer)

    done = optimizer.outer_step * optimizer.every + optimizer.local_steps  # a newcomer's too
    for step, images, labels in torch_common.batches(kv, done, args.steps):
        torch_common.follow_cosine(optimizer, 2e-3, (step - 1) / args.steps)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if args.checkpoint_every and step % args.checkpoint_every == 0:
            # Each rank has a model and an inner optimizer of its own. Any other gets rank 0's.
            state = torch_common.save(step, model.state_dict(), optimizer.state_dict())
            kv.checkpoint(state, range(1, kv.size))
    optimizer.sync()
    torch_common.report(kv, model)
