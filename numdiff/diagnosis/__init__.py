"""Describing failures: their patterns, what they share, their error maps and the code that changed. Nothing here
prints.
"""
