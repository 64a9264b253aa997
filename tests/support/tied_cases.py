"""Jobs whose errors tie, exactly or once they are rounded, and jobs with the zeros that real results have."""

import torch
from engine_cases import make_job


def _last_bit(old):
    return (old.view(torch.int32 if old.dtype == torch.float32 else torch.int16) ^ 1).view(old.dtype)


def _noisy(old, noise):
    return old.float() + torch.finfo(old.dtype).eps * noise / 4


_CHANGES = {
    "last_bit": lambda old, noise: (old, _last_bit(old)),
    "shifted": lambda old, noise: (old, old + 0.5),
    "filled": lambda old, noise: (old * 2.0**-14 / 2 ** (16 * (old.dtype != torch.float16)), old * 0 + 1),
    "constant": lambda old, noise: (old * 0 + 0.25, torch.where(noise > 2, 0.5, 0.25)),
    "noisy": lambda old, noise: (old, _noisy(old, noise)),
    "rectified": lambda old, noise: (old.relu(), _noisy(old, 64 * noise).relu()),
    "masked": lambda old, noise: (old * (noise > 0), _noisy(old, noise) * (noise > 0.01)),
}
TIED = list(_CHANGES)


def tied_job(kind, dtype_name, shape):
    dtype, generator = getattr(torch, dtype_name), torch.Generator().manual_seed(0)
    old, noise = torch.randn((2, *shape), generator=generator)
    return make_job(*(side.to(dtype) for side in _CHANGES[kind](old.to(dtype), noise)))
