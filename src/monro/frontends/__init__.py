"""Model source text: reading it into a `Model`, and writing it back."""

from monro.frontends.loading import ModelFormat, is_control_stream, load_model, load_model_and_data, read_model_data

__all__ = ["ModelFormat", "is_control_stream", "load_model", "load_model_and_data", "read_model_data"]
