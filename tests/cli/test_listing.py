"""``list`` foretells a capture with the same options, and a capture says what came to nothing."""

from captures import capture, write_kernels
from command import numdiff

KERNELS = """
def unsupported(x):
    raise numdiff.Skip("needs another device")

double = Kernel(
    "double",
    inputs=lambda n, rng: {"x": rng.normal(n).requires_grad_()},
    backends={"eager": lambda x: x * 2, "other": unsupported},
    sweep={"n": [8]},
)
"""


def test_a_capture_of_nothing_says_so_and_list_takes_the_options_of_its_replay(tmp_path):
    kernels = write_kernels(tmp_path, KERNELS)
    said = capture(kernels, tmp_path / "old", "--set", "n=250,500", "--backend", "other", "--configs").said
    assert "n=250,500 is read as 2 values" in said
    assert "--configs added nothing" in said and "holds nothing to compare" in said
    options = (
        "--inputs-from",
        tmp_path / "old",
        "--backend",
        "eager",
        "--no-reference",
        "--no-broadcast",
        "--configs",
    )
    listed = numdiff("list", kernels, *options, status=0).stdout
    assert (
        "2 cases, about 12 kB on disk" in listed
    )  # An input, an upstream gradient, an output and a gradient.
    assert "(12 kB)" in capture(kernels, tmp_path / "new", *options).said
