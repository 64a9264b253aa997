"""Running captures and comparisons as Ray tasks. Nothing imports this unless ``--ray`` is given."""
