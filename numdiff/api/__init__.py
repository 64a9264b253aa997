"""The public functions that judge: ``compare``, ``verify`` and ``assert_close``."""
