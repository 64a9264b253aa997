"""From two tensors, and maybe a reference, to the totals that a verdict needs. Nothing here judges."""
