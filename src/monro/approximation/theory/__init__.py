"""Exact moments, limiting rates and simulation of the recursion on a linear problem."""
