"""What a model from a NONMEM control stream remembers, so that it can be applied to other data."""

from monro.frozen import frozen_dataclass


@frozen_dataclass
class StreamBinding:
    """The stream, and what its model took from the data.

    Attributes
    ----------
    text
        The control stream. `Model.source` starts as a copy, but changes when covariate effects are added.
    problem
        The index of the problem in the stream.
    header
        The fields of the header of the data file, in upper case; empty if it has none.
    requirements
        The compartments and retained values that the model has. Those that its data did not need were left out.
    freezes_variances
        Whether the residual variances are those with every ETA at 0, as without INTERACTION.
    """

    text: str
    problem: int
    header: tuple[str, ...]
    requirements: tuple[str, ...]
    freezes_variances: bool = False
