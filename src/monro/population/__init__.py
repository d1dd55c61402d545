"""Nonlinear mixed-effects models: fitting by SAEM, and what is done with a fit."""
