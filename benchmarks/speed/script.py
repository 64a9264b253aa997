"""What people write today: ``python script.py OLD.safetensors NEW.safetensors``."""

import sys

import torch
from safetensors.torch import load_file

old, new = load_file(sys.argv[1]), load_file(sys.argv[2])
failures = 0
for name in old:
    try:
        torch.testing.assert_close(new[name], old[name])
    except AssertionError as error:
        failures += 1
        print(name, error)
sys.exit(bool(failures))
