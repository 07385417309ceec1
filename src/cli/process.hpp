#pragma once

// How the process starts and ends.
namespace shardiff {

// Sets up signals, the allocator and OpenBLAS. Call it first.
void prepare_process();

// Returns `status` for main to return, or exits with it where returning could hang.
[[nodiscard]] int finish_process(int status);

}  // namespace shardiff
