"""The release gate: running a baseline's cases, accepting changes into it, and the checklist."""
