#pragma once

#include <functional>

#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/cuda/libraries.hpp"

// cuBLASLt explains its errors, and names the algorithm of a classic call, only to its logger.
namespace shardiff {

void listen_to_logger(const CublasLt& lt);

// The text of this thread's last error in parentheses, to follow a message; or nothing. It is
// given once.
[[nodiscard]] std::string logged_reason();
// For errors that were expected, so that they are not taken for a later one's reason.
void forget_logged_error();

// The algorithm that cuBLASLt ran during `call`, if it ran one.
[[nodiscard]] std::optional<AlgoConfig> traced_algorithm(const CublasLt& lt,
                                                         const std::function<void()>& call);

}  // namespace shardiff
