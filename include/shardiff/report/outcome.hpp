#pragma once

#include <cstdint>

#include "shardiff/report/report.hpp"

// Whether a report is good news.
namespace shardiff {

// Nothing was found, but something that a pass would claim was not examined.
inline constexpr int kInconclusiveStatus = 4;

// By the report's verdict and its --fail-on, unless it records a status of its own.
[[nodiscard]] int exit_status(const Report& report);

// An error outranks a fault, and a fault an inconclusive case.
[[nodiscard]] int worse_status(int a, int b);

enum class Tone : std::uint8_t { good, bad, neutral };
[[nodiscard]] Tone tone_of(Outcome verdict);
// Of a table's cell, which may be any text.
[[nodiscard]] Tone tone_of(std::string_view cell);
[[nodiscard]] inline bool is_bad(Outcome verdict) { return tone_of(verdict) == Tone::bad; }

[[nodiscard]] bool tests_any_tolerance(const Report& report);
[[nodiscard]] bool any_tensor_fails_tolerance(const Report& report);

}  // namespace shardiff
