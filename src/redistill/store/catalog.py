"""The record of which image files a label store was made for."""

from typing import NamedTuple

import torch

from redistill.store.files import pack_tensors
from redistill.store.names import Names


class Catalog(NamedTuple):
    """The images that the labels belong to, in the order that plans index them."""

    names: Names
    sizes: torch.Tensor
    digests: torch.Tensor
    targets: torch.Tensor
    """Column numbers. Like the sizes and digests, int64 [images]."""

    def pack(self) -> bytes:
        return pack_tensors({**self._asdict(), "names": self.names.text})
