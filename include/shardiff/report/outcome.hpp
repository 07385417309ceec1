#pragma once

#include <cstdint>

#include "shardiff/config/json.hpp"

// Whether a report is good news.
namespace shardiff {

// Nothing was found, but something that a pass would claim was not examined.
inline constexpr int kInconclusiveStatus = 4;

// By the report's verdict and its --fail-on, unless it records a status of its own.
[[nodiscard]] int exit_status(const Json& report);

// An error outranks a fault, and a fault an inconclusive case.
[[nodiscard]] int worse_status(int a, int b);

enum class Tone : std::uint8_t { good, bad, neutral };
[[nodiscard]] Tone tone_of(std::string_view verdict);

[[nodiscard]] bool any_tensor_fails_tolerance(const Json& report);

}  // namespace shardiff
