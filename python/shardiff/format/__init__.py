"""The files of a capture. Nothing here knows of models."""
