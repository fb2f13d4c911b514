"""gradkv for PyTorch.

- `ddp_hook` sends the gradients of a DistributedDataParallel model through gradkv.
- `Optimizer` is a torch.optim.Optimizer whose update runs in gradkv. It needs no process group.
- `DiLoCo` trains locally and exchanges only every so many steps, for slow links.
"""

from gradkv.torch.ddp import HookState, ddp_hook
from gradkv.torch.diloco import DiLoCo
from gradkv.torch.optimizer import Optimizer

__all__ = ["DiLoCo", "HookState", "Optimizer", "ddp_hook"]
