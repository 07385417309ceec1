"""What a step did, written down as it runs. Nothing here judges it."""
