#include "shardiff/report/outcome.hpp"

#include <pwd.h>

#include <algorithm>

#include "shardiff/judge/options.hpp"

namespace shardiff {
namespace {

bool any_tensor(const Json& report, const char* group, const char* count) {
  return std::ranges::any_of(report.value("tensors", Json::array()), [&](const Json& tensor) {
    return tensor.contains(group) && tensor.at(group).at(count) != 0;
  });
}

}  // namespace

int exit_status(const Json& report) {
  if (report.contains("status")) return report.at("status");
  const auto fail_on = parse_word<FailOn>(report.at("config").value("fail-on", "verdict"));
  const Json trials = report.value("trials", Json::object());
  const std::string verdict = plain_text(report.at("verdict"));
  const int not_good = verdict == "inconclusive" ? kInconclusiveStatus : 1;
  const int by_verdict = tone_of(verdict) == Tone::good ? 0 : not_good;
  // One side alone has nothing to differ from.
  if (fail_on == FailOn::verdict || report.value("one_side", false)) return by_verdict;
  // Tensors that could not be compared pass no test.
  const bool unmatched = report.at("command") == "compare" && report.value("unmatched", 0) > 0;
  const bool bits_differ =
      any_tensor(report, "bitwise", "different") || trials.value("bits_differ", 0) > 0 ||
      std::ranges::any_of(report.value("answers", Json::array()),
                          [](const Json& answer) { return answer.at("same_class") == false; });
  const bool mismatched = any_tensor_fails_tolerance(report) || trials.value("failed", 0) > 0;
  if (!report.contains("tensors")) return bits_differ && fail_on == FailOn::bits ? 1 : by_verdict;
  return unmatched || (fail_on == FailOn::bits ? bits_differ : mismatched) ? 1 : 0;
}

int worse_status(int a, int b) {
  const auto badness = [](int status) { return status == kInconclusiveStatus ? 1 : 2 * status; };
  return badness(a) >= badness(b) ? a : b;
}

Tone tone_of(std::string_view verdict) {
  for (const char* good : {"identical", "rounding", "close", "same", "ok", "listed"}) {
    if (verdict == good) return Tone::good;
  }
  for (const char* bad :
       {"precision-loss", "overflow", "defect", "different", "changed", "failed", "error"}) {
    if (verdict == bad) return Tone::bad;
  }
  return Tone::neutral;
}

bool any_tensor_fails_tolerance(const Json& report) {
  return any_tensor(report, "tolerance", "mismatched");
}

}  // namespace shardiff
