"""The result of a fit, as data: its parts, its text and its file."""
