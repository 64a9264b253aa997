"""Collecting the calls of an unchanged program. Only their inputs are stored here; a capture then runs them."""
