"""Under `shardiff verify`, the reference follows the ranks in what their number explains."""
