"""Files and URLs: reading byte ranges, safetensors headers and stored source code."""
