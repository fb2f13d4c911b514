"""A rank that fits three weights, and prints them."""

import numpy as np

import gradkv

with gradkv.open(zstd=True) as kv:
    x = np.random.default_rng(kv.rank).standard_normal((256, 3))
    y = x @ [1, 2, 3]
    w = kv.init("w", np.zeros(3), optimizer="sgd", lr=0.5)
    for _ in range(50):
        kv.pushpull("w", x.T @ (x @ w - y) / len(x), out=w)
    print(kv.mode, w.round(3))
