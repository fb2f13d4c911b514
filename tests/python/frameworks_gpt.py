"""Fine-tunes distilgpt2 for frameworks.py, under DDP and torch.optim or under gradkv's Optimizer.

usage: frameworks_gpt.py ddp | gradkv STEP_AT_WHICH_RANK_1_DIES
"""

import io
import json
import os
import signal
import sys

import torch
import transformers

import gradkv
import gradkv.torch

NAME = "distilbert/distilgpt2"
STEPS, ACCUMULATED, CHECKPOINT_AT, MAX_NORM = 4, 2, 2, 1.0
OPTIONS = {"lr": 2e-4, "weight_decay": 0.1, "eps": 1e-6}
PROMPT = "The barge took the salt to the"


def train(rank, model, optimizer, update, done=0, saved=None):
    """Yields after each step. `update` takes it, and returns the norm of the gradient."""
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 2 * STEPS)
    if saved:
        optimizer.load_state_dict(saved[0])
        schedule.load_state_dict(saved[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    for step in range(done + 1, STEPS + 1):
        optimizer.zero_grad()
        for part in range(ACCUMULATED):
            text = f"{PROMPT} abbey on day {100 * rank + 10 * step + part}."
            tokens = tokenizer(text, return_tensors="pt").input_ids
            (model(tokens, labels=tokens).loss / ACCUMULATED).backward()
        norm = update()
        schedule.step()
        if rank == 0:
            print(json.dumps({"step": step, "norm": float(norm)}), flush=True)
        yield step, schedule


def groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]


def with_ddp(model):
    def update():
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        return norm

    torch.distributed.init_process_group("gloo")
    rank, ddp = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(groups(model), **OPTIONS)
    list(train(rank, ddp, optimizer, update))
    if rank == 0:
        torch.save(model.state_dict(), "ddp.pt")
    torch.distributed.destroy_process_group()


def with_gradkv(model, dies_at):
    def update():
        optimizer.step()
        return optimizer.grad_norm

    with gradkv.open() as kv:
        state = kv.restore()
        done, *saved = torch.load(io.BytesIO(state)) if state else [0]
        optimizer = gradkv.torch.Optimizer(
            kv, model, groups(model), optimizer="adamw", max_grad_norm=MAX_NORM, **OPTIONS
        )
        for step, schedule in train(kv.rank, model, optimizer, update, done, saved):
            if step == CHECKPOINT_AT:
                parts = step, optimizer.state_dict(moments=False), schedule.state_dict()
                torch.save(parts, file := io.BytesIO())
                kv.checkpoint(file.getvalue())
            if (step, kv.rank, state) == (dies_at, 1, None):
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()  # no dropout
    if sys.argv[1] == "ddp":
        with_ddp(pretrained)
    else:
        with_gradkv(pretrained, int(sys.argv[2]))
