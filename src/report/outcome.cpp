#include "shardiff/report/outcome.hpp"

#include <algorithm>

namespace shardiff {
namespace {

bool any_tensor_differs(const Report& report) {
  return std::ranges::any_of(report.tensors(), [](const TensorEntry* tensor) {
    return tensor->bitwise && tensor->bitwise->different != 0;
  });
}

}  // namespace

int exit_status(const Report& report) {
  if (report.status) return *report.status;
  const auto fail_on = parse_word<FailOn>(report.config.value("fail-on", "verdict"));
  const int not_good = report.verdict == Outcome::inconclusive ? kInconclusiveStatus : 1;
  const int by_verdict = tone_of(report.verdict) == Tone::good ? 0 : not_good;
  if (fail_on == FailOn::verdict) return by_verdict;
  if (const auto* algorithms = report.as<AlgorithmsBody>()) {
    const bool same_bits = std::ranges::all_of(algorithms->answers, &AnswerEntry::same_class);
    return fail_on == FailOn::bits && !same_bits ? 1 : by_verdict;
  }
  const bool tensor_fails =
      fail_on == FailOn::bits ? any_tensor_differs(report) : any_tensor_fails_tolerance(report);
  // Tensors that could not be compared pass no test.
  if (const auto* compared = report.as<ComparedBody>()) {
    if (tensor_fails || compared->unmatched > 0) return 1;
    return report.missing.empty() ? 0 : kInconclusiveStatus;
  }
  const auto* judged = report.as<JudgedBody>();
  // One side alone has nothing to differ from.
  if (judged == nullptr || judged->one_side == true) return by_verdict;
  // A step's tensors are only those of some layers, in layouts that can be joined.
  if (judged->step && by_verdict != 0) return by_verdict;
  if (judged->step && report.verdict == Outcome::identical) return 0;
  if (judged->step && fail_on == FailOn::bits) return 1;
  if (judged->step && !tests_any_tolerance(report)) return kInconclusiveStatus;
  const TrialsEntry trials = judged->trials.value_or(TrialsEntry{});
  return tensor_fails || (fail_on == FailOn::bits ? trials.bits_differ : trials.failed) > 0 ? 1 : 0;
}

int worse_status(int a, int b) {
  const auto badness = [](int status) { return status == kInconclusiveStatus ? 1 : 2 * status; };
  return badness(a) >= badness(b) ? a : b;
}

Tone tone_of(Outcome verdict) {
  using enum Outcome;
  constexpr std::array kGood{identical, rounding, close, same, ok, listed};
  constexpr std::array kBad{precision_loss, overflow, defect, different, changed, failed, error};
  if (std::ranges::count(kGood, verdict) > 0) return Tone::good;
  return std::ranges::count(kBad, verdict) > 0 ? Tone::bad : Tone::neutral;
}

Tone tone_of(std::string_view cell) {
  static const Strings words = spellings<Outcome>();
  const auto found = std::ranges::find(words, cell);
  return found == words.end() ? Tone::neutral
                              : tone_of(static_cast<Outcome>(found - words.begin()));
}

bool tests_any_tolerance(const Report& report) {
  return std::ranges::any_of(
      report.tensors(), [](const TensorEntry* tensor) { return tensor->tolerance.has_value(); });
}

bool any_tensor_fails_tolerance(const Report& report) {
  return std::ranges::any_of(report.tensors(), [](const TensorEntry* tensor) {
    return tensor->tolerance && tensor->tolerance->mismatched != 0;
  });
}

}  // namespace shardiff
