import itertools

import pytest
import torch
from tensor_files import Opened

import numdiff
from numdiff.formats.opening import open_pair

LAYOUTS = {
    "python": "tmp/jit_inductor/{}_launch_{}_{}.pt",
    "cpp": "tmp/aoti_torch/{}_launch_{}_{}_cpu.pt",
    "cpp without separator": "tmp/aoti_torch{}_launch_{}_{}_cuda:0.pt",
    "copied": "aoti_torch{}_launch_{}_{}_cuda_0.pt",
}
MM, RELU, NORM = "aoti_torch_cuda_mm_out", "triton_poi_fused_relu_0", "triton_per_fused_native_layer_norm_1"
_garbage = itertools.count(1000)


def write(folder, launches, layout="python"):
    """Each launch is a kernel, and each argument's value before and after it. None is uninitialised."""
    for kernel, arguments in launches:
        for argument, values in arguments.items():
            for phase, value in zip(("before", "after"), values, strict=True):
                path = folder / LAYOUTS[layout].format(phase, kernel, argument)
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(torch.tensor([next(_garbage) if value is None else value]), path)
    return folder


def layers(fault=None, warm=False):
    """A matmul and a ReLU, six times. In a warm run each output buffer already holds its result."""
    launches, values = [], [step + 100 * (fault is not None and step >= fault) for step in range(12)]
    for step, value in enumerate(values):
        arguments = {f"buf{step}": (value if warm else None, value)}
        if step % 2 == 0:
            arguments |= {f"buf{step - 1}": (values[step - 1],) * 2} if step else {"arg0_1": (7, 7)}
        launches.append((RELU if step % 2 else MM, arguments))
    return launches


def differences(tmp_path, old, new):
    old, new = map(Opened, open_pair(write(tmp_path / "old", old), write(tmp_path / "new", new)))
    assert old.entries.keys() == new.entries.keys()
    return [name for name in old.entries if old.bytes(name) != new.bytes(name)], new


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_ids(tmp_path, layout):
    launches = [
        (NORM, {"layers_0_weight": (1, 1), "buf0": (None, 2)}),
        ("my_kernel_0", {"buf0": (2, 2), "a_bias": (3, 3)}),
    ]
    opened = Opened(write(tmp_path, launches, layout))
    assert opened.snapshot.manifest.kind == "inductor"
    cases = [f"{NORM}/layers_0_weight", "my_kernel_0/a_bias", f"{NORM}/buf0", "my_kernel_0/buf0"]
    assert [case.id for case in opened.snapshot.manifest.cases] == cases
    assert list(opened.unread) == [f"{NORM}/buf0/before_launch"]
    assert len(opened.entries) == 7


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fault", [0, 3, 10, 11])
def test_the_first_difference_is_the_faulty_launch_of_a_repeated_kernel(tmp_path, fault, warm):
    differing, _ = differences(tmp_path, layers(warm=warm), layers(fault, warm=warm))
    assert differing[0] == f"{RELU if fault % 2 else MM}/buf{fault}/after_launch"


def test_uninitialised_buffers_and_scratch_memory_never_differ(tmp_path):
    launches = [*layers(), (NORM, {"workspace_0": (None, None)})]
    differing, new = differences(tmp_path, launches, launches)
    assert differing == []
    assert new.unread[f"{MM}/buf0/before_launch"].startswith("it differs, but it may be uninitialised")


def test_real_inputs_are_compared_before_the_launch(tmp_path):
    def launches(weight):
        return [
            (NORM, {"arg1_1": (weight, 0), "buf0": (None, weight)}),
            (RELU, {"buf0": (weight, 5), "buf1": (9, 5)}),
        ]

    differing, new = differences(tmp_path, launches(1), launches(2))
    assert set(differing) == {
        f"{NORM}/arg1_1/before_launch",
        f"{NORM}/buf0/after_launch",
        f"{RELU}/buf0/before_launch",
    }
    assert new.numbers(f"{RELU}/buf1/before_launch") == [9]


def test_a_changed_cache_is_a_result_and_not_a_first_input(tmp_path):
    def launches(x):
        return [(RELU, {"buf0": (None, x)}), (NORM, {"buf0": (x, x), "arg0_1": (0, x)})]

    assert differences(tmp_path, launches(1), launches(2))[0][0] == f"{RELU}/buf0/after_launch"


def test_the_backward_graph_follows_the_forward_one(tmp_path):
    def launches(x):
        return [
            (NORM, {"primals_1": (1, 1), "buf7": (None, x)}),
            ("triton_poi_fused_mul_0", {"tangents_1": (1, 1), "rsqrt": (x, x), "buf0": (None, x)}),
            ("triton_red_fused_sum_1", {"buf0": (x, x), "buf1": (None, x)}),
        ]

    assert differences(tmp_path, launches(1), launches(2))[0][0] == f"{NORM}/buf7/after_launch"


def test_a_damaged_buffer_is_not_withheld(tmp_path):
    write(tmp_path, [(RELU, {"buf0": (None, 1)})])
    (tmp_path / LAYOUTS["python"].format("before", RELU, "buf0")).write_bytes(b"")
    assert "is empty" in Opened(tmp_path).damage(f"{RELU}/buf0/before_launch")


def test_a_buffer_that_is_an_earlier_result_on_one_side_only_is_inconclusive(tmp_path):
    def launches(read):
        return [(RELU, {"buf0": (None, 1)}), (NORM, {"buf0": (read, 5), "buf1": (None, 2)})]

    result = numdiff.compare(write(tmp_path / "old", launches(1)), write(tmp_path / "new", launches(9)))
    assert [each.id for each in result.findings if each.gap == "inconclusive"] == [
        f"{NORM}/buf0/before_launch"
    ]
