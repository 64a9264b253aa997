"""Finding the smallest case that still fails, for ``numdiff shrink``."""
