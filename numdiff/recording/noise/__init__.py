"""Measuring rounding noise while recording: that of a whole model, and that of one replayed module."""
