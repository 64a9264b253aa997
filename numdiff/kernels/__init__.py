"""The built-in catalogue: one module an operator, written with the public API alone."""
