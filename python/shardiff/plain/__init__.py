"""Runs a script once more with its compiled code, and takes what the judge holds to the twins."""
