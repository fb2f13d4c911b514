"""Trains a 784-256-10 network on Fashion-MNIST, with nothing but NumPy.

gradkv run -n 4 -s 2 -- python train_numpy.py
gradkv run -n 4 --mode allreduce -- python train_numpy.py

With --checkpoint, a job that has a name and a directory resumes after its last whole epoch:

gradkv run -n 4 --job demo --data-dir /tmp/demo -- python train_numpy.py --checkpoint
"""

import argparse

import fashion_mnist
import numpy as np
from fashion_mnist import Floats, Ints

import gradkv

NAMES = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
GLOBAL_BATCH = 128


def new_model() -> list[Floats]:
    random = np.random.default_rng(0)
    shapes = [((256, 784), 784), ((256,), 784), ((10, 256), 256), ((10,), 256)]
    return [(random.uniform(-1, 1, shape) / n**0.5).astype(np.float32) for shape, n in shapes]


def forward(model: list[Floats], images: Floats) -> tuple[Floats, Floats]:
    w1, b1, w2, b2 = model
    hidden = np.maximum(images @ w1.T + b1, 0)
    return hidden, hidden @ w2.T + b2


def gradients(model: list[Floats], images: Floats, labels: Ints) -> list[Floats]:
    """Of the batch's mean cross-entropy."""
    hidden, logits = forward(model, images)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    error /= len(labels)
    back = (error @ model[2]) * (hidden > 0)
    return [back.T @ images, back.sum(axis=0), error.T @ hidden, error.sum(axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", action="store_true", help="after each epoch")
    args = parser.parse_args()

    with gradkv.open() as kv:
        images, labels = fashion_mnist.load("train", kv.rank, kv.size)
        test_images, test_labels = fashion_mnist.load("t10k", kv.rank, kv.size)
        saved = kv.restore()  # first, so that init returns the checkpoint's weights
        model = kv.init(NAMES, new_model(), optimizer="sgd", lr=0.05, momentum=0.9)
        if saved is None and args.checkpoint:
            kv.checkpoint(b"0")  # or a crash would leave steps that cannot be taken back
        elif saved and kv.rank == 0:
            print(f"resuming after epoch {int(saved)}")

        for epoch in range(int(saved or 0), args.epochs):
            order = np.random.default_rng([epoch, kv.rank]).permutation(len(labels))
            for batch in np.array_split(order, 60000 // GLOBAL_BATCH):
                grads = gradients(model, images[batch], labels[batch])
                kv.pushpull(NAMES, grads, out=model, weight=len(batch))
            if args.checkpoint:
                kv.checkpoint(b"%d" % (epoch + 1))

            right = forward(model, test_images)[1].argmax(axis=1) == test_labels
            counts = kv.allreduce("accuracy", np.array([right.sum(), len(right)]))
            if kv.rank == 0:
                print(f"epoch {epoch + 1}: test accuracy {counts[0] / counts[1]:.2%}")


if __name__ == "__main__":
    main()
