"""What a kernel changes in its process is undone, whichever way torch offers to change it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from command import environment

LEAKS = [
    "torch._inductor.config.fallback_random = True",  # First, while Inductor is not yet imported.
    "torch._inductor.config.emulate_precision_casts = True",
    "torch._dynamo.config.suppress_errors = True",
    "torch.compiler.set_stance('force_eager')",
    "torch.autocast('cpu', torch.float16).__enter__()",
    "torch.set_flush_denormal(True)",
    "torch.set_default_device('meta')",
    "torch.device('meta').__enter__()",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.enable_flash_sdp(False)",
    "torch.use_deterministic_algorithms(True)",
    "torch.set_grad_enabled(False)",
    "(kept := torch.inference_mode()).__enter__()",
    "(mode := Doubling()).__enter__()",  # torch 2.6 crashes on a mode that nothing else refers to.
    "torch.set_num_threads(2)",
    "os.environ['FAST_MATH'] = '1'",
    "os.chdir('/')",
    "torch.backends.mkldnn.enabled = False; torch.backends.disable_global_flags()",
]
if hasattr(torch.backends, "fp32_precision"):  # From torch 2.9 on. Flags cannot be set after the last leak.
    LEAKS[-1:-1] = [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ]
# In a process of its own, so that a failure cannot spoil other tests.
SCRIPT = """
import json, os, sys
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from numdiff.capture.environment import flags
from numdiff.capture.case.process_state import restored_state

class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * 2

def observe():
    x = torch.ones(2, 2, requires_grad=True)
    seen = [repr(x @ x), repr(torch.tensor(1e-30) * 1e-10), flags(), torch.get_num_threads()]
    seen += [os.environ.get("FAST_MATH"), os.getcwd(), torch.get_autocast_dtype("cpu")]
    if "torch._dynamo" not in sys.modules:
        return [*seen, False, False, False, "default"]
    inductor, dynamo = torch._inductor.config, torch._dynamo
    seen += [inductor.fallback_random, inductor.emulate_precision_casts, dynamo.config.suppress_errors]
    return [*seen, dynamo.eval_frame._stance.stance]

first, found = observe(), {}
for leak in json.loads(sys.argv[1]):
    with restored_state():
        import torch._inductor.config, torch._dynamo
        exec(leak)
        inside = observe()
    found[leak] = [inside != first, observe() == first]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-c", SCRIPT, json.dumps(LEAKS)]
    done = subprocess.run(command, env=environment(OMP_NUM_THREADS="1"), capture_output=True, text=True)
    assert done.returncode == os.EX_OK, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("leak", LEAKS)
def test_a_change_holds_in_its_own_run_and_no_longer(outcomes, leak):
    assert outcomes[leak] == [True, True]
