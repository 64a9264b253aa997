"""More than 2^31 elements: captured whole, compared to the far end, and an overflow named."""

import pytest
from captures import capture, write_kernels
from command import findings

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def negate(x_ptr, y_ptr, n, INDEX: tl.constexpr, WRAPS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    source = at & 0x7FFFFFFF if WRAPS else at
    tl.store(y_ptr + at, -tl.load(x_ptr + source, mask=at < n), mask=at < n)

def backend(index, wraps):
    def launch(x):
        y = torch.empty_like(x)
        negate[(triton.cdiv(x.numel(), 4096),)](x, y, x.numel(), index, wraps, 4096)
        return y

    return launch

NEW = os.environ["VERSION"] == "new"
large = Kernel(
    "large",
    inputs=lambda rng: {"x": rng.normal((2**16 + 1, 1), dtype=torch.bfloat16).repeat(1, 2**15)},
    backends={"wrapping": backend(tl.int64, NEW), "overflowing": backend(tl.int32 if NEW else tl.int64, False)},
    reference=False,
)
"""


@pytest.mark.gpu
def test_a_case_above_two_to_the_31_elements(tmp_path):
    kernels, old, new = write_kernels(tmp_path, KERNELS), tmp_path / "old", tmp_path / "new"
    capture(kernels, old, device="cuda", env={"VERSION": "old"})
    captured = capture(kernels, new, "--inputs-from", old, device="cuda", env={"VERSION": "new"}, status=1)
    assert captured.run("large", "overflowing")["failure"]["kind"] == "int32_overflow"
    found = findings("compare", old, new, status=1)
    assert found["large/x=65537x32768/overflowing"]["verdict"] == "error"
    wrapped = found["large/x=65537x32768/wrapping/output"]
    assert (wrapped["verdict"], wrapped["region"]) == ("values", [[65536, 65537], [0, 32768]])
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
