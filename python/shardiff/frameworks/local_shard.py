"""What this rank has of one parameter."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass
class LocalShard:
    """A parameter or buffer, or the run of another tensor that stands for one."""

    names: list[str]  # more than one if it is tied
    module: str
    tensor: Tensor
    run: slice | None = None
    placeholder: Tensor | None = None  # what the module has, where that holds no values

    def cut(self, local: Tensor) -> Tensor:
        return local if self.run is None else local.reshape(-1)[self.run]

    @property
    def is_trained(self) -> bool:
        return (self.tensor if self.placeholder is None else self.placeholder).requires_grad
