"""Running one case in a worker: its inputs, each backend forward and backward, the reference and the noise."""
