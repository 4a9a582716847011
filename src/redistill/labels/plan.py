"""A plan: the plain numbers that say how to draw one batch of views, and their packed form."""

import struct
from dataclasses import dataclass, replace

import numpy as np

from redistill.labels.bits import pack_bits, packed_size, unpack_bits

# batch size, flags, tiles per side, the shift that makes tops and lefts non-negative
_HEAD = struct.Struct("<IBBH")
_LAM, _BOX, _GROUP = struct.Struct("<f"), struct.Struct("<4H"), struct.Struct("<I")
_HAS_PARTNERS, _HAS_BOX, _HAS_GROUP = 1, 2, 4


@dataclass(eq=False)  # Not frozen: Lightning moves a batch by assigning to every field of every dataclass in it.
class Plan:
    indices: np.ndarray
    """int64 [n]: each view's image."""
    boxes: np.ndarray
    """int64 [n, 4]: top, left, height, width, in the image's pixels. Outside the image is black."""
    flips: np.ndarray
    """bool [n]: mirror after the crop."""
    partners: np.ndarray | None = None
    """int64 [n]: the view that each view is mixed with. None without a mix."""
    lam: float = 1.0
    """Mixup's weight of a view against its partner. CutMix keeps the value that its box was drawn from."""
    mix_box: tuple[int, int, int, int] | None = None
    """CutMix's top, left, bottom, right, in the view's pixels. None for Mixup."""
    tiles: np.ndarray | None = None
    """int64 [n, 2, f]: the order of the image's f rows of tiles, and of its f columns, before the crop."""
    teacher_group: int = 0
    """How many views a train-mode teacher saw at once. 0 for the whole batch."""

    def __len__(self) -> int:
        return len(self.indices)

    def own_share(self, image_size: int) -> float:
        """How much of each view is its own image, and not its partner's."""
        if self.mix_box is None:
            return self.lam
        top, left, bottom, right = self.mix_box
        return 1 - (bottom - top) * (right - left) / image_size**2

    def partner_region(self, image_size: int) -> tuple[int, int, int, int, float]:
        """The top, left, bottom and right of where the partner shows, and its share there."""
        if self.partners is None:
            return 0, 0, 0, 0, 0.0
        if self.mix_box is None:
            return 0, 0, image_size, image_size, 1 - float(self.lam)
        top, left, bottom, right = map(int, self.mix_box)
        return top, left, bottom, right, 1.0

    def unmixed(self) -> "Plan":
        return replace(self, partners=None, lam=1.0, mix_box=None)

    def for_rows(self, rows: range) -> "Plan":
        """The plan of the views at these positions, followed by those of their partners that lie outside them."""
        if len(rows) == len(self):
            return self
        keep = np.arange(rows.start, rows.stop)
        partners = None
        if self.partners is not None:
            keep = np.concatenate([keep, np.setdiff1d(self.partners[keep], keep)])
            new_position = np.zeros(len(self), np.int64)
            new_position[keep] = np.arange(len(keep))
            partners = new_position[self.partners[keep]]
        tiles = None if self.tiles is None else self.tiles[keep]
        return replace(
            self,
            indices=self.indices[keep],
            boxes=self.boxes[keep],
            flips=self.flips[keep],
            partners=partners,
            tiles=tiles,
        )

    def pack(self) -> bytes:
        """Each column takes as many bits as its largest value needs."""
        shift = max(0, -int(self.boxes[:, :2].min()))
        columns = [self.indices[:, None], self.boxes + np.array([shift, shift, 0, 0]), self.flips[:, None]]
        flags, optional = 0, b""
        if self.partners is not None:
            columns.append(self.partners[:, None])
            flags, optional = flags | _HAS_PARTNERS, optional + _LAM.pack(self.lam)
        if self.mix_box is not None:
            flags, optional = flags | _HAS_BOX, optional + _BOX.pack(*self.mix_box)
        if self.teacher_group:
            flags, optional = flags | _HAS_GROUP, optional + _GROUP.pack(self.teacher_group)
        if self.tiles is not None:
            columns.append(self.tiles.reshape(len(self), -1))
        table = np.concatenate(columns, axis=1, dtype=np.int64)
        widths = np.array([int(largest).bit_length() for largest in table.max(axis=0)])
        head = _HEAD.pack(len(self), flags, 0 if self.tiles is None else self.tiles.shape[2], shift)
        return head + optional + bytes(widths.tolist()) + pack_bits(table, widths)

    @classmethod
    def unpack(cls, record: bytes) -> tuple["Plan", bytes]:
        """The plan at the start of `record`, and the bytes after it."""
        batch_size, flags, tiles, shift = _HEAD.unpack_from(record)
        at = _HEAD.size
        optional = {}
        for flag, layout in ((_HAS_PARTNERS, _LAM), (_HAS_BOX, _BOX), (_HAS_GROUP, _GROUP)):
            if flags & flag:
                optional[flag] = layout.unpack_from(record, at)
                at += layout.size
        mixed = _HAS_PARTNERS in optional
        widths = np.array(list(record[at : at + 6 + mixed + 2 * tiles]))
        packed = record[at + len(widths) :]
        table = unpack_bits(packed, batch_size, widths)
        plan = cls(
            indices=table[:, 0].copy(),
            boxes=table[:, 1:5] - np.array([shift, shift, 0, 0]),
            flips=table[:, 5].astype(bool),
            partners=table[:, 6].copy() if mixed else None,
            lam=optional.get(_HAS_PARTNERS, (1.0,))[0],
            mix_box=optional.get(_HAS_BOX),
            tiles=table[:, 6 + mixed :].reshape(batch_size, 2, tiles).copy() if tiles else None,
            teacher_group=optional.get(_HAS_GROUP, (0,))[0],
        )
        return plan, packed[packed_size(batch_size, widths) :]
