"""Measuring the rounding noise of plain PyTorch code, by running it several times under random rounding."""
