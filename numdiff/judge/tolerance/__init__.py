"""The rules that decide whether two arrays of one shape are close enough."""
