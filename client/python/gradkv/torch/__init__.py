"""gradkv for PyTorch.

- `init_process_group("gradkv")` runs any torch.distributed program, once this is imported.
- `compress` then compresses the gradients of a DDP or FSDP2 model.
- `ddp_hook` sends the gradients of a DistributedDataParallel model through gradkv.
- `Optimizer` is a torch.optim.Optimizer whose update runs in gradkv. It needs no process group.
- `DiLoCo` trains locally and exchanges only every so many steps, for slow links.
- `Embedding` and `EmbeddingBag` keep their rows in a table, which may be larger than any worker.
- `EmbeddingBagCollection` has many such tables, and takes one request for all of them.
"""

from gradkv.torch.backend import ProcessGroup
from gradkv.torch.collection import EmbeddingBagCollection
from gradkv.torch.compression import compress
from gradkv.torch.ddp import HookState, ddp_hook
from gradkv.torch.diloco import DiLoCo
from gradkv.torch.embedding import Embedding, EmbeddingBag
from gradkv.torch.optimizer import Optimizer

__all__ = [
    "DiLoCo",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HookState",
    "Optimizer",
    "ProcessGroup",
    "compress",
    "ddp_hook",
]
