"""Views of two snapshots in which their tensors pair up: renamed, joined from ranks, or rounded to one dtype."""
