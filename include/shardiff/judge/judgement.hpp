#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/judge/diagnosis.hpp"
#include "shardiff/judge/evidence.hpp"
#include "shardiff/judge/options.hpp"

// What comes out of a judgement, as plain data.
namespace shardiff {

struct Suggestion {
  double rtol;
  double atol;
  double catches;
};

// A coarse grid over the tensor as a matrix.
struct DifferenceMap {
  Index rows = 0;
  Index cols = 0;
  std::vector<double> rms;      // of the difference in each cell
  std::vector<Index> row_cuts;  // shard boundaries, in elements
  std::vector<Index> col_cuts;
};

struct TensorJudgement {
  std::string name;
  std::string layer;
  Phase phase = Phase::forward;
  bool is_result = true;
  bool has_tokens = false;  // an activation or its gradient, which the next layer takes
  DType dtype = DType::fp32;
  DType sharded_dtype = DType::fp32;
  Shape shape;
  std::string layout;
  Verdict verdict = Verdict::identical;
  bool inherited = false;
  // Of an inherited activation: a fault that only an earlier fault can answer for, and a search
  // for a factor or shift of at least some relative size in a part of it.
  std::optional<Finding> own_fault;
  std::function<std::optional<Finding>(double smallest)> find_pattern;
  // Of an inherited gradient: its relative difference, without a share of flipped gates.
  std::function<double(double most_flipped)> difference_beside_gates;
  Difference difference;
  double relative_difference = 0;  // rms difference over rms value
  double rms = 0;                  // of an operand that differs
  std::optional<double>
      factor;  // the best fit of sharded = factor * unsharded, for a large operand
  std::optional<Diagnosis> unsharded;
  std::optional<Diagnosis> sharded;
  std::optional<Suggestion> suggested;
  std::optional<DifferenceMap> map;

  [[nodiscard]] bool unsharded_is_wrong() const { return unsharded && unsharded->location; }
};

struct LayerSummary {
  std::string name;
  std::string formula;
  Verdict verdict = Verdict::identical;
  bool inherited = false;
  double input_difference = 0;
  double output_difference = 0;
};

// A difference that grew too fast between two captured layers.
struct Jump {
  std::string after;
  std::string before;
  Phase phase;
  double from;
  double to;
  std::string tensor{};
  std::optional<double> factor{};  // if that is all that differs
};

struct Judgement {
  Verdict verdict = Verdict::identical;
  std::vector<TensorJudgement> tensors;  // in the order in which they are computed
  std::vector<Finding> causes;
  std::vector<LayerSummary> layers;
  std::optional<std::string> first_different;
  std::optional<std::string> first_faulty;
  std::optional<Jump> jump;
  std::vector<Missing> missing;
  // Results of two captures that are off in the same way, each with any cause.
  std::vector<std::pair<std::string, std::optional<Finding>>> shared_inaccuracies;
  Strings notes;
};

[[nodiscard]] Judgement judge(const Evidence& evidence, const JudgeOptions& options,
                              bool with_maps = true);

// Records a cause, or adds the tensor or side to the entry that it already has.
void report_cause(std::vector<Finding>& causes, Finding finding);

// Whether --allow covers a fault.
[[nodiscard]] bool is_allowed(const JudgeOptions& options, const Finding& finding);

[[nodiscard]] Tolerance tolerance_in_force(const JudgeOptions& options, DType a, DType b);

}  // namespace shardiff
