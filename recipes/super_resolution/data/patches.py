"""Training patches, read lazily from pictures that need not fit in memory together.

Decoding a DIV2K picture takes far longer than training on one patch of it. So the sampler walks
the folder in pools of pictures that fit in the cache, and stays with each pool for many patches.
"""

import math
import operator
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from .folders import Pair

# A small folder is passed over several times in an epoch, since loader workers restart after each.
_MIN_EPOCH_PATCHES = 16_000
# Each quarter turn, and that upside down: whether to transpose, and the two axes' directions.
_POSES = (
    *((False, 1, 1), (False, -1, 1), (True, -1, 1), (True, 1, 1)),
    *((False, -1, -1), (False, 1, -1), (True, 1, -1), (True, -1, -1)),
)


class Patches(Dataset[tuple[Tensor, Tensor]]):
    """Item i is a random LR patch of picture i with its HR patch, flipped and rotated alike.

    It draws from torch's global stream, which the Trainer seeds from each sample's position.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        size: int,
        cached: int,
        candidates: int = 1,
        shuffle_channels: bool = False,
    ) -> None:
        self.pairs = pairs
        self.size = size
        self.cached = cached
        self.candidates = candidates
        self.shuffle_channels = shuffle_channels
        self._cache: OrderedDict[int, tuple[np.ndarray, np.ndarray]] = OrderedDict()

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        low, high = self._load(index)
        # Each call of torch or NumPy costs more than its arithmetic, so there are few of them.
        limits = [side - self.size + 1 for side in low.shape[:2]] * self.candidates + [8]
        draws = torch.randint(math.lcm(*limits), (len(limits),)).tolist()
        *places, pose = map(operator.mod, draws, limits)
        top, left = self._most_detailed(low, list(zip(places[::2], places[1::2], strict=True)))
        transposed, down, across = _POSES[pose]
        channels = torch.randperm(3).tolist() if self.shuffle_channels else [0, 1, 2]

        def cut(pixels: np.ndarray, scale: int) -> Tensor:
            square = _square(pixels, top * scale, left * scale, self.size * scale)
            planes = square.transpose((2, 1, 0) if transposed else (2, 0, 1))[:, ::down, ::across]
            patch = np.array([planes[channel] for channel in channels], np.float32)
            return torch.from_numpy(np.divide(patch, 255, out=patch))

        return cut(low, 1), cut(high, self.pairs[index].scale)

    def _most_detailed(self, low: np.ndarray, corners: list[tuple[int, int]]) -> tuple[int, int]:
        """Flat patches teach little."""
        if len(corners) == 1:
            return corners[0]
        green = np.array([_square(low[..., 1], *corner, self.size) for corner in corners], np.int16)
        steps = green[:, 1:] - green[:, :-1], green[..., 1:] - green[..., :-1]
        return corners[(abs(steps[0]).sum((1, 2)) + abs(steps[1]).sum((1, 2))).argmax()]

    def _load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if index not in self._cache:
            if len(self._cache) == self.cached:
                self._cache.popitem(last=False)
            low, high = self.pairs[index].load()
            side = self.size * self.pairs[index].scale
            self._cache[index] = mirrored_up_to(low, self.size), mirrored_up_to(high, side)
        self._cache.move_to_end(index)
        return self._cache[index]


class PoolSampler(Sampler[int]):
    """Shuffles the pictures into pools and goes round each pool ``reuse`` times.

    It draws from torch's global stream, which the Trainer seeds for each epoch on every rank alike.
    """

    def __init__(self, pictures: int, pool: int, reuse: int) -> None:
        self.pictures = pictures
        self.pools = math.ceil(pictures / pool)
        self.reuse = reuse
        self.passes = math.ceil(_MIN_EPOCH_PATCHES / (pictures * reuse))

    def __len__(self) -> int:
        return self.passes * self.pictures * self.reuse

    def __iter__(self) -> Iterator[int]:
        for _ in range(self.passes):
            for pool in torch.randperm(self.pictures).tensor_split(self.pools):
                yield from pool.tolist() * self.reuse


def pool_size(pairs: Sequence[Pair], cache_mb: int) -> int:
    """How many decoded pairs are sure to fit in ``cache_mb`` megabytes; at least one."""
    largest = max(3 * math.prod(pair.high.size) * (1 + pair.scale**-2) for pair in pairs)
    return max(1, int(cache_mb * 2**20 / largest))


def _square(pixels: np.ndarray, top: int, left: int, side: int) -> np.ndarray:
    return pixels[top : top + side, left : left + side]


def mirrored_up_to(pixels: np.ndarray, side: int) -> np.ndarray:
    """Bicubic mirrors edges too, so mirrored LR is still exactly the reduction of mirrored HR."""
    bottom, right = (max(0, side - length) for length in pixels.shape[:2])
    if not (bottom or right):
        return pixels
    return np.pad(pixels, [(0, bottom), (0, right), (0, 0)], mode="symmetric")
