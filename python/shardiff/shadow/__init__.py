"""The shadow run: every operator and collective is repeated on fp64 twins."""
