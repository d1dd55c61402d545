"""The first bytes of the binary formats, whose readers are imported only for a file that has them."""

PARQUET_SIGNATURE = b"PAR1"
XPORT_SIGNATURE = b"HEADER RECORD*******LIB"
SAS7BDAT_SIGNATURE = bytes(12) + b"\xc2\xea\x81\x60\xb3\x14\x11\xcf"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
ZIP_SIGNATURE = b"PK\x03\x04"
