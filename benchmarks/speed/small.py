"""A kernel whose cases take next to no time, so that a capture of it shows numdiff's own costs."""

import numdiff

small = numdiff.Kernel(
    "small",
    inputs=lambda seed, rng: {"x": rng.normal((8, 64)).requires_grad_()},
    backends={"eager": lambda x: x.softmax(-1)},
    sweep={"seed": range(10_000)},
)
