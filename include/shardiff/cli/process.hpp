#pragma once

#include <string>

// How the process starts and ends.
namespace shardiff {

// Sets up signals and the allocator. Call it first.
void prepare_process();

// Returns `status` for main to return, or exits with it where returning could hang.
[[nodiscard]] int finish_process(int status);
// Prints the one line of an error, and exits without waiting for any thread.
[[noreturn]] void fail(int status, const std::string& message);

}  // namespace shardiff
