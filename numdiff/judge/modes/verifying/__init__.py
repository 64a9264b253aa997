"""The steps of ``verify``: which results are paired, and what each finding proves."""
