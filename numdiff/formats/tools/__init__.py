"""The dumps of other tools, each of which has a layout of its own."""
