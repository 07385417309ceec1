#include "notes.hpp"

namespace shardiff {
namespace {

// Notes pairs of tensors that have something in common on one side only.
void note_pairs(const std::map<std::string, std::string>& here,
                const std::map<std::string, std::string>& there, std::string_view what,
                std::string_view side, Strings& notes) {
  constexpr std::size_t kMostNotes = 8;
  std::map<std::string, std::string> first_with;
  for (const auto& [name, key] : here) {
    const auto [first, is_new] = first_with.try_emplace(key, name);
    const auto a = there.find(first->second);
    const auto b = there.find(name);
    if (is_new || a == there.end() || b == there.end() || a->second == b->second ||
        notes.size() >= kMostNotes)
      continue;
    notes.push_back(
        fmt::format("'{}' and '{}' {} on the {} side only.", first->second, name, what, side));
  }
}

}  // namespace

void note_aliases(const TensorFile& expected, const TensorFile& actual, Comparison& comparison) {
  std::array<std::map<std::string, std::string>, 2> hashes;
  std::array<std::map<std::string, std::string>, 2> storage;
  for (const auto& each : comparison.tensors) {
    const TensorJudgement& tensor = each.tensor;
    if (tensor.difference.elements < 2) continue;
    hashes[0][tensor.name] = tensor.difference.expected_hash;
    hashes[1][tensor.name] = tensor.difference.actual_hash;
    for (std::size_t side = 0; side < 2; ++side) {
      const auto& places = (side == 0 ? expected : actual).storage;
      const std::string& name =
          side == 0 || each.actual_name.empty() ? tensor.name : each.actual_name;
      storage[side][tensor.name] = places.contains(name) ? places.at(name) : "own " + name;
    }
  }
  for (std::size_t side = 0; side < 2; ++side) {
    const char* name = side == 0 ? "expected" : "actual";
    note_pairs(hashes[side], hashes[1 - side], "are bit-identical", name, comparison.notes);
    note_pairs(storage[side], storage[1 - side], "share storage", name, comparison.notes);
  }
}

void note_numbers(const TensorFile& expected, const TensorFile& actual,
                  const CompareOptions& options, Strings& notes) {
  Strings changes;
  for (const auto& [name, number] : expected.numbers) {
    const auto other = actual.numbers.find(name);
    if (other != actual.numbers.end() && other->second != number && options.wants(name))
      changes.push_back(fmt::format("'{}' is {} and {}", name, number, other->second));
  }
  if (!changes.empty())
    notes.push_back(
        fmt::format("Numbers outside the tensors differ, which the verdict leaves out: {}.",
                    listed(changes, 4)));
}

void note_nan(Comparison& comparison) {
  for (const auto& each : comparison.tensors) {
    if (each.verdict != Closeness::identical || each.tensor.difference.mismatched == 0) continue;
    comparison.notes.push_back(
        fmt::format("'{}' holds NaN on both sides, which assert_close rejects without equal_nan.",
                    each.tensor.name));
    return;
  }
}

}  // namespace shardiff
