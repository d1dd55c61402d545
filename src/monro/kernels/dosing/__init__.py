"""Dose schedules (lags, infusions, transit absorption, ADDL) and steady state."""
