# Turns "CUBLASLT_MATMUL_TILE_64x64 = 15," into {"TILE", "64x64", 15},
s/^ *CUBLASLT_(MATMUL_)?(TILE|STAGES|INNER_SHAPE|CLUSTER_SHAPE)_([0-9A-Za-z]+) = ([0-9]+),.*/{"\2", "\3", \4},/p
