"""Files from ``torch.save`` and plain pickles, read without torch and without running their code."""
