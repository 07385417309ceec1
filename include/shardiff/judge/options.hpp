#pragma once

#include <optional>
#include <vector>

#include "shardiff/config/case.hpp"
#include "shardiff/config/causes.hpp"

namespace shardiff {

enum class FailOn : std::uint8_t { verdict, tolerance, bits };
template <>
inline Strings spellings<FailOn>() {
  return {"verdict", "tolerance", "bits"};
}

// A cause that is intended, as long as it leaves this many mantissa bits.
struct Allowance {
  Cause cause;
  int fewest_bits = 0;
  // In place of a cause: compiled code that was captured without its kernels.
  bool is_eager = false;
};
inline constexpr Allowance kAllowEager{Cause::inherited, 0, true};
inline constexpr Allowance kAllowTf32{Cause::low_precision_operands, 10};

void parse_value(const std::string& text, Allowance& out);
[[nodiscard]] Json value_json(const Allowance& value);

struct JudgeOptions {
  std::optional<double> rtol;
  std::optional<double> atol;
  std::vector<Allowance> allow;
  Index sample = 0;
  bool mentions_sample = true;  // in a note, as when the user asked for one
};

inline const Option<FailOn> kFailOn{"fail-on", Topic::judgement, FailOn::verdict,
                                    "What makes the exit status 1"};

[[nodiscard]] Options judge_options();
[[nodiscard]] JudgeOptions judge_settings(const Case& config);

}  // namespace shardiff
