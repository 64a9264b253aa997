"""What a kernel does to its inputs, its module and its process is seen, and reaches no other run."""

import pytest
from captures import Captured, capture, write_kernels
from command import findings

KERNELS = """
import enum, itertools

NEW = os.environ["VERSION"] == "new"
torch.set_grad_enabled(False)

def declare(name, backend, inputs=vector, **options):
    globals()[name] = Kernel(name, inputs=inputs, backends={"eager": backend}, **options)

def leaking(x):
    if NEW:
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
    return x.detach()

declare("leak", leaking)
declare("after", lambda x: x * (3 if NEW else 2))
declare("innocent", lambda x: torch.ones(3))

class Average(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("table", torch.full((8,), 3.0 if NEW else 2.0))
        self.register_buffer("cache", None)
        self.cached = False
        if NEW:
            self.register_buffer("unused", torch.zeros(1))

    def forward(self, x):
        if not self.cached:
            self.cache, self.cached = torch.ones_like(x), True
        self.mean = self.mean * 0.9 + x.detach() * (0.5 if NEW else 0.1)
        return x * self.cache

declare("rebinding", Average())

def stray(x, out):
    out.copy_(x)
    if NEW:
        out.as_strided((1,), (1,), 5).fill_(7)

declare("gaps", stray, lambda rng: {"x": rng.normal((2, 4)), "out": torch.empty(2, 8)[:, :4]})

calls = itertools.count()
declare("racing_float", lambda x: 1.0 + 100 * NEW * next(calls))
declare("scalar", lambda x: (x.flip(0) if NEW else x).cumsum(0)[-1].item() / 3 + 1e-8 * NEW,
        lambda rng: {"x": rng.uniform(1000)})

def overlapping(rng):
    base = rng.normal(12)
    return {"a": base[:8], "b": base[4:]}

declare("alias", lambda a, b: (a.add_(1), b * 2)[1], overlapping)

def beside(rng):
    offsets = torch.tensor([0, 2, 5])
    return {"x": torch.nested.nested_tensor_from_jagged(rng.normal((5, 4)), offsets), "offsets": offsets}

declare("offsets", lambda x, offsets: x + torch.nested.nested_tensor_from_jagged(x.values(), offsets), beside)
Mode = enum.Enum("Mode", "A B")
declare("enumerated", lambda x, mode: x, lambda: {"x": torch.ones(1), "mode": Mode.B if NEW else Mode.A})

def overwriting(x):
    x.data.add_(0.5).sub_(0.25)
    return (x - 0.25) * 2

jitter = itertools.count()
wrong = [
    Kernel("lost", inputs=vector, backends={"mine": lambda x: (x * 2).detach()}, reference=lambda x: x * 2),
    Kernel("short", inputs=vector, backends={"mine": lambda x: (x * 2,)}, reference=lambda x: (x * 2, x * 3)),
    Kernel("overwriting", inputs=vector, backends={"mine": overwriting}, reference=lambda x: x * 2),
    Kernel("noisy", inputs=lambda rng: {"x": rng.normal(64)}, backends={
        "eager": lambda x: x * 2 + x.roll(next(jitter)) * 0.01, "mine": lambda x: torch.full_like(x, 100),
    }),
]
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    kernels = write_kernels(folder, KERNELS)
    capture(kernels, folder / "old", env={"VERSION": "old"})
    capture(kernels, folder / "new", "--inputs-from", folder / "old", env={"VERSION": "new"})
    return folder / "old", folder / "new"


def by_name(found):
    return {(each["id"].split("/")[0], *each["id"].split("/")[2:]): each for each in found.values()}


@pytest.fixture(scope="module")
def compared(pair):
    return by_name(findings("compare", *pair))


@pytest.fixture(scope="module")
def verified(pair):
    return by_name(findings("verify", pair[0]))


@pytest.mark.parametrize(
    ("kernel", "name", "verdict"),
    [
        ("leak", "grad.x", "uncovered"),
        ("after", "grad.x", "values"),
        ("innocent", "output", "identical"),
        ("rebinding", "output", "identical"),
        ("rebinding", "mutated.param.mean", "values"),
        ("gaps", "mutated.out", "identical"),
        ("gaps", "mutated.out (outside its view)", "mutation"),
        ("racing_float", "output", "nondeterministic"),
        ("offsets", "output", "identical"),
    ],
)
def test_compare(compared, kernel, name, verdict):
    assert compared[kernel, "eager", name]["verdict"] == verdict


def test_a_float_that_was_computed_in_float32_is_judged_so(compared):
    assert compared["scalar", "eager", "output"]["passed"]


def test_a_buffer_that_the_replay_overrides_or_that_is_new_is_pointed_out(compared):
    notes = " ".join(compared["rebinding", "eager", "output"]["notes"])
    assert "own buffer table differs" in notes and "only one side has param.unused" in notes


def test_another_member_of_an_enum_is_another_input(compared):
    assert compared[("enumerated",)]["verdict"] == "inputs"


@pytest.mark.parametrize(
    ("kernel", "backend", "name", "verdict"),
    [
        ("lost", "mine", "grad.x", "missing"),
        ("short", "mine", "output.1", "missing"),
        ("overwriting", "mine", "mutated.x", "mutation"),
        ("noisy", "mine", "output", "values"),
        ("alias", "eager", "output", "close"),
    ],
)
def test_verify(verified, kernel, backend, name, verdict):
    assert verified[kernel, backend, name]["verdict"] == verdict


def test_an_empty_buffer_among_the_inputs_holds_nothing_of_the_heap(pair):
    assert Captured(pair[0]).tensors("gaps", "inputs")["out"].isnan().all()
