"""The worker process, which runs the user's kernels. It needs only torch, NumPy and safetensors."""
