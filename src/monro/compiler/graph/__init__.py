"""Expression graphs: nodes, functions of them, and passes over them. Nothing here depends on LLVM."""
