"""Versions of a small model, which any process can make for itself."""

import numpy as np

SHAPES = {"embedding": (1500, 701), "block.weight": (16, 30, 500), "block.bias": (77,)}
SIZE_BYTES = 2 * sum(map(np.prod, SHAPES.values()))


def noise(seed):
    """Random bits, so with NaNs among them, and with nothing in common with another seed's."""
    random = np.random.default_rng(seed)
    return {
        name: random.integers(1 << 16, size=shape, dtype=np.uint16).view(np.float16)
        for name, shape in SHAPES.items()
    }


def stepped(step):
    """Differs from the step before in every hundredth value."""
    tensors = noise(0)
    for tensor in tensors.values():
        for earlier in range(step):
            tensor.reshape(-1).view(np.uint16)[earlier % 100 :: 100] += 1
    return tensors


def bits(tensors):
    return {name: (t.dtype, t.shape, hash(t.tobytes())) for name, t in tensors.items()}
