"""Fine-tunes a language model on a text file, with Hugging Face's Trainer on the gradkv backend.

pip install transformers accelerate
torchrun --nproc-per-node 2 finetune.py book.txt --steps 200 --codec int8
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import gradkv.torch

parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--out", default="finetuned", help="the folder for the result")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4, help="passages for each rank in a step")
parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
parser.add_argument("--codec", help="compresses the gradients, such as int8")
args = parser.parse_args()

torch.distributed.init_process_group("gradkv")  # before Trainer makes a group of its own

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
if len(tokens) < 2 * args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens, too few for two of --length {args.length}")
passages = [{"input_ids": p, "labels": p} for p in tokens.unfold(0, args.length, args.length)]
held_out = max(len(passages) // 10, 1)

trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model),
    transformers.TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        ddp_find_unused_parameters=False,
        eval_on_start=True,  # as evaluate() before train() would keep the model out of DDP
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=passages[:-held_out],
    eval_dataset=passages[-held_out:],
)


class Compress(transformers.TrainerCallback):  # type: ignore[misc, unused-ignore]
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        gradkv.torch.compress(trainer.model_wrapped, codec=args.codec)


if args.codec:
    trainer.add_callback(Compress())
trainer.train()
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    tokenizer.save_pretrained(args.out)
    print(f"the loss on held-out text went from {before:.3f} to {after:.3f}; saved in {args.out}")
torch.distributed.destroy_process_group()
