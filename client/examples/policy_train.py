"""Fine-tunes a language model on a text file, and publishes its bf16 weights after every step.

pip install transformers
gradkvd &
export GRADKV_SERVERS=127.0.0.1:7411 GRADKV_JOB=demo
python policy_generate.py "Once upon a time" &
python policy_generate.py "The weather is" &
python policy_train.py book.txt
"""

import argparse
import copy
import json
from pathlib import Path

import torch
import transformers

import gradkv

parser = argparse.ArgumentParser(description="Fine-tunes a language model, and publishes it.")
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=1e-5)
parser.add_argument("--batch", type=int, default=4, help="passages in a step")
parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens, too few for --length {args.length}")
passages = tokens.unfold(0, args.length, 1)

model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr)
served = copy.deepcopy(model).bfloat16()  # casting the model keeps its tied weights tied

with gradkv.open(role="observer") as kv:
    for step in range(1, args.steps + 1):
        batch = passages[torch.randint(len(passages), (args.batch,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        served.load_state_dict(model.state_dict())
        note = json.dumps({"step": step, "last": step == args.steps}).encode()
        before = kv.bytes_sent
        version = kv.publish("policy", served.state_dict(), note=note)
        sent_mb = (kv.bytes_sent - before) / 1e6
        print(
            f"step {step}: loss {loss.item():.3f}, version {version} in {sent_mb:.1f} MB",
            flush=True,
        )
