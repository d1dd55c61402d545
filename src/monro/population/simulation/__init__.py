"""Predictions and simulated observations from a model or a fit, and forecasts for individuals."""
