"""The error for an invalid cell of a data set, shared by the reader, the observation models and the kernels."""

from monro.errors import DataError
from monro.formatting import escape_unprintable, format_quoted


class CellError(DataError):
    """A cell that cannot be used.

    Parameters
    ----------
    location
        The source, line and subject of the row.
    column
        The column's heading, or its reserved name if the data have no such column.
    value
        The cell's text ("." if it is empty) or its number. None if the data have no such column.
    remedy
        Complete sentences that state the violated rule and the correction.
    """

    def __init__(self, location: str, column: str, value: str | float | None, remedy: str) -> None:
        super().__init__(location, column, value, remedy)  # Pickling rebuilds the error from these arguments.
        self.location, self.column, self.value, self.remedy = location, column, value, remedy

    def __str__(self) -> str:
        if self.value is None:
            content = f"there is no column {self.column}"
        elif self.value == ".":
            content = f"column {self.column} is empty"
        else:
            value = format_quoted(self.value) if isinstance(self.value, str) else f"{self.value:g}"
            content = f"column {self.column} holds {value}"
        return escape_unprintable(f"{self.location}: {content}. {self.remedy}")
