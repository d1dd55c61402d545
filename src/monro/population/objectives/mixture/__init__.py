"""The likelihood of a mixture, from one objective for each class."""
