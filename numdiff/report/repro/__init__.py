"""The standalone script that ``explain --repro`` writes."""
