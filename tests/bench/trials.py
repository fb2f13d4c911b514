"""What is summed, and how often."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Trial:
    label: str
    tensor_bytes: tuple[int, ...]
    warmup: int
    steps: int
    workload: str | None = None  # what `gradkv bench` calls this list of tensors

    @property
    def spelling(self) -> str:
        """As trial.h describes it."""
        return f"{self.warmup}:{self.steps}:{','.join(map(str, self.tensor_bytes))}"


def size_label(len_bytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if len_bytes >= unit:
            return f"{len_bytes / unit:g} {name}"
    return f"{len_bytes} B"


def one_tensor(len_bytes: int, steps: int) -> Trial:
    return Trial(size_label(len_bytes), (len_bytes,), max(1, steps // 4), max(2, steps))


def resnet50(steps: int) -> Trial:
    """The 161 tensors of ResNet-50, which hold 25,557,032 parameters."""

    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [outputs * inputs * side * side, outputs, outputs]  # with its batch norm

    lengths, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            lengths += convolution(inputs, width, 1) + convolution(width, width, 3)
            lengths += convolution(width, 4 * width, 1)
            if block == 0:
                lengths += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    lengths += [1000 * inputs, 1000]
    sizes = tuple(4 * length for length in lengths)
    return Trial("ResNet-50", sizes, max(1, steps // 4), max(2, steps), "resnet50")
