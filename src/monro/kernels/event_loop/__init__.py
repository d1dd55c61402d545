"""The compiled loop over the events of one subject, and its NumPy interface."""
