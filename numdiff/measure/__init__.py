"""Computing the error statistics of two arrays. The engines decide nothing: ``judge.tolerance`` does."""
