"""Capturing a script that knows nothing of shardiff: `python -m shardiff record`."""
