import pytest

from monro.data import read


@pytest.fixture(scope="session")
def read_text(tmp_path_factory):
    """Return a function that reads a file with the given content. In text without newlines, spaces separate rows."""
    path = tmp_path_factory.mktemp("data") / "study.csv"

    def read_content(text, **options):
        if isinstance(text, str):
            text = (text if "\n" in text or "\r" in text else text.replace(" ", "\n")).encode()
        path.write_bytes(text)
        return read(path, **options)

    return read_content
