"""Generates text from the newest weights that policy_train.py has published, until its last step.

Start any number of these, before the trainer or after it.
"""

import argparse
import json

import torch
import transformers

import gradkv

parser = argparse.ArgumentParser(description="Generates text from a model that is being trained.")
parser.add_argument("prompt")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=16, help="how many to add to the prompt")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
prompt = tokenizer(args.prompt, return_tensors="pt")
config = transformers.AutoConfig.from_pretrained(args.model)  # the weights all come from gradkv
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

with gradkv.open(role="observer") as kv, kv.follow("policy", out=model.state_dict()) as follower:
    while True:
        follower.update()
        note = json.loads(follower.note)
        tokens = model.generate(
            **prompt, max_new_tokens=args.tokens, pad_token_id=tokenizer.eos_token_id
        )
        print(f"step {note['step']}: {tokenizer.decode(tokens[0])!r}", flush=True)
        if note["last"]:
            break
