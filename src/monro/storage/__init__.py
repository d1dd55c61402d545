"""Versioned files: guarded atomic writes, locks, zip archives, schemas that pin stored names, and the disk cache."""
