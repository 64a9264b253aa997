"""The compiled engine for tensors that are on a GPU, written with Triton."""
