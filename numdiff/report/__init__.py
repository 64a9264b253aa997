"""A comparison as text, JSON and pages. Nothing here measures or judges."""
