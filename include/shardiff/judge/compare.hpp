#pragma once

#include "shardiff/io/checkpoint.hpp"
#include "shardiff/judge/judgement.hpp"

// Comparison without operands, which cannot tell rounding from a fault.
namespace shardiff {

enum class Closeness : std::uint8_t { identical, close, inconclusive, different };
template <>
inline Strings spellings<Closeness>() {
  return {"identical", "close", "inconclusive", "different"};
}

struct CompareOptions {
  JudgeOptions judge;
  Strings only;
  Layouts layouts;
  bool bitwise = false;
  bool equal_nan = false;
  // The expected side's name and the actual side's. A * stands for the same text in both.
  std::vector<std::pair<std::string, std::string>> names{};
  Strings exclude{};
  bool main_only = false;  // of a folder's parts

  [[nodiscard]] bool excludes(const std::string& name) const {
    return !exclude.empty() && is_selected(exclude, name);
  }
  [[nodiscard]] bool wants(const std::string& name) const {
    return is_selected(only, name) && !excludes(name);
  }
};

inline constexpr std::array kComparedSides{"expected", "actual"};

struct ComparedTensor {
  TensorJudgement tensor;  // its name, dtypes, shape, layout, difference and map
  Closeness verdict = Closeness::identical;
  std::string problem;        // why it could not be compared, if so
  std::string actual_name{};  // if it is another
  std::optional<Location> location{};
};

struct Comparison {
  Closeness verdict = Closeness::identical;
  std::vector<ComparedTensor> tensors;
  Strings only_expected;
  Strings only_actual;
  std::vector<Finding> causes;
  std::vector<Missing> missing;
  Strings notes;
  std::array<std::string, 2> formats;  // of each side's main part. Empty for a plain file
};

// Several actual files are ranks. Throws InputError if no tensor is on both sides.
[[nodiscard]] Comparison compare_models(const SavedModel& expected,
                                        const std::vector<SavedModel>& actual,
                                        const CompareOptions& options);
// One part of each.
[[nodiscard]] Comparison compare_files(const Checkpoint& expected,
                                       const std::vector<Checkpoint>& actual,
                                       const CompareOptions& options);

}  // namespace shardiff
