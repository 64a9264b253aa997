"""Holding a recorded tensor to the rounding noise that was measured through its model."""

from numdiff.arrays import Array
from numdiff.judge.pairs import TensorPair
from numdiff.judge.tolerance.model_noise import Held, blocks, hold, score
from numdiff.snapshot.manifest import ModelNoise
from numdiff.snapshot.reader import RunRef


def noise_of(side: RunRef, name: str) -> ModelNoise | None:
    """Return the measured noise of a recorded tensor, if it has any."""
    entry = side.run.tensors.get(name)
    return entry.model_noise if entry else None


def held_to_noise(pair: TensorPair, side: RunRef, *, carried: bool) -> Held | None:
    """Hold new to one side's noise: that of the whole model if rounding was ``carried`` here, or else its module's."""
    noise = noise_of(side, pair.name)
    deviation = None if noise is None else noise.total if carried else noise.own
    arrays = dense_arrays(pair.name, pair.old, pair.new) if deviation else None
    if noise is None or deviation is None or arrays is None:
        return None
    return hold(score(blocks(*arrays), noise.typical), deviation)


def dense_arrays(name: str, *sides: RunRef) -> list[Array] | None:
    """Return a tensor's values on each side, or None unless they are dense, equally shaped and not empty."""
    if not all(name in side.run.tensors and side.run.tensors[name].layout == "strided" for side in sides):
        return None
    arrays = [side.tensor(name).array for side in sides]
    return arrays if arrays[0].size and all(each.shape == arrays[0].shape for each in arrays) else None
