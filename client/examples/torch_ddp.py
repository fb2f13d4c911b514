"""An ordinary DistributedDataParallel script, whose gradients travel through gradkv.

GRADKV_CODEC=int8 GRADKV_PULL_CODEC=int8 torchrun --nproc-per-node 2 torch_ddp.py
"""

import torch
import torch_common

import gradkv
import gradkv.torch

args = torch_common.arguments()
torch.distributed.init_process_group("gloo")
with gradkv.open() as kv:
    model = torch.nn.parallel.DistributedDataParallel(torch_common.new_model())
    model.register_comm_hook(kv, gradkv.torch.ddp_hook)  # the one new line
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    done = torch_common.load(kv.restore(), model, optimizer)
    for step, images, labels in torch_common.batches(kv, done, args.steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if args.checkpoint_every and step % args.checkpoint_every == 0:
            kv.checkpoint(torch_common.save(step, model.state_dict(), optimizer.state_dict()))
    torch_common.report(kv, model.module)
torch.distributed.destroy_process_group()
