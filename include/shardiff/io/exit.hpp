#pragma once

#include <string_view>

namespace shardiff {

// Prints the one line of an error, settles any drafts, and exits without waiting for a thread.
[[noreturn]] void exit_with_error(int status, std::string_view message);

}  // namespace shardiff
