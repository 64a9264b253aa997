"""Comparing two recordings of a model, in the order of execution."""
