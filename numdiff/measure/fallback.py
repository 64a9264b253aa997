"""Telling the user that a compiled engine failed, and that a slower one does its work."""

import warnings


def warn_of_fallback(instead: str, kernel: str, error: Exception) -> None:
    """Warn with the last line of the error, which is where a compiler says what went wrong."""
    reason = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    warnings.warn(f"numdiff measures {instead}, since its {kernel} kernel failed ({reason})", stacklevel=1)
