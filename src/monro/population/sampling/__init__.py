"""Compiled sampling of each subject's random effects, conditional on its data."""
