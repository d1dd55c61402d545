"""Builders that translate expressions and statements into LLVM IR text."""
