#pragma once

#include "shardiff/io/tensor_file.hpp"
#include "shardiff/judge/judgement.hpp"

// Comparison without operands, which cannot tell rounding from a fault.
namespace shardiff {

enum class Closeness : std::uint8_t { identical, close, different };
template <>
inline Strings spellings<Closeness>() {
  return {"identical", "close", "different"};
}

struct CompareOptions {
  JudgeOptions judge;
  Strings only;
  Layouts layouts;
  bool bitwise = false;
  bool equal_nan = false;
};

struct ComparedTensor {
  TensorJudgement tensor;  // its name, dtypes, shape, layout, difference and map
  Closeness verdict = Closeness::identical;
  std::string problem;  // why it could not be compared, if so
};

struct Comparison {
  Closeness verdict = Closeness::identical;
  std::vector<ComparedTensor> tensors;
  Strings only_expected;
  Strings only_actual;
  std::vector<Finding> causes;
  Strings notes;
};

// Several actual files are ranks.
[[nodiscard]] Comparison compare_files(const TensorFile& expected,
                                       const std::vector<TensorFile>& actual,
                                       const CompareOptions& options);

}  // namespace shardiff
