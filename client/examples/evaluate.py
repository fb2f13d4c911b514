"""Evaluates a classifier over shards of uneven size, and aggregates once, at the root.

    gradkv run -n 3 -- python evaluate.py

A mean of the ranks' means would weigh a small shard like a large one, and a score such as macro F1
is no mean at all. So the ranks send their predictions, and the result is the same for any number
of them. The classifier picks the class whose mean training image is nearest.
"""

import fashion_mnist
import numpy as np

import gradkv

CLASSES = 10


def main() -> None:
    with gradkv.open() as kv:
        images, labels = fashion_mnist.load("train", kv.rank, kv.size)
        sums = np.stack([images[labels == c].sum(0, dtype=np.float64) for c in range(CLASSES)])
        counts = np.bincount(labels, minlength=CLASSES)
        kv.allreduce(["sums", "counts"], [sums, counts])
        means = sums / counts[:, None]

        images, labels = fashion_mnist.load("t10k")
        start, end = (len(labels) * rank**2 // kv.size**2 for rank in (kv.rank, kv.rank + 1))
        distances = (means**2).sum(axis=1) - 2 * images[start:end] @ means.T
        shards = kv.gather("results", np.stack([labels[start:end], distances.argmin(1)], axis=1))

    if shards is not None:
        truth, guess = np.concatenate(shards).T
        confusion = np.bincount(truth * CLASSES + guess, minlength=CLASSES**2).reshape(CLASSES, -1)
        f1 = 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))
        print(f"shards of {[len(shard) for shard in shards]} images")
        print(f"accuracy {np.mean(truth == guess):.2%}, macro F1 {f1.mean():.4f}")


if __name__ == "__main__":
    main()
