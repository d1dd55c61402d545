"""Compilation of LLVM IR to machine code, and its execution from Python."""
