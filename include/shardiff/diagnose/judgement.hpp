#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardiff/diagnose/score.hpp"
#include "shardiff/ops/operator.hpp"

// What goes into a judgement and what comes out, as plain data.
namespace shardiff {

// What `run` knows about a side from its settings and `check` cannot. Never the planted fault.
struct SideHints {
  std::map<std::string, Index> roundings;           // by tensor: narrow slices and micro-batches
  std::map<std::string, DType> narrow_accumulator;  // by tensor
  double underflow = 0;
};

struct Evidence {
  std::vector<Stage> stages;
  TensorMap full;
  std::vector<TensorMap> ranks;  // empty to judge `full` alone
  Layouts layouts{};
  SideHints unsharded{};
  SideHints sharded{};
  bool bias_differs = false;   // the sides are set to add a bias at different steps
  bool sharded_alone = false;  // `full` only gives the shapes
  bool layered = false;   // a stage's activations come from earlier ones, which answer for them
  bool captured = false;  // steps that were not captured may lie between the stages
};

// A hypothesis that was tested and held.
struct Finding {
  Cause cause;
  std::string evidence;
  std::map<std::string, double> fit{};
  std::string remedy{};  // in place of the cause's usual one
};

struct ReportedCause {
  Finding finding;
  std::string side;  // unsharded, sharded or both
  Strings tensors;   // the first is where it starts
  std::string stage{};
  bool allowed = false;
  std::set<std::string> further{};  // the tensors after the first, for looking them up
};

struct Location {
  Index elements = 0;
  std::vector<Index> ranks;
  std::vector<Range> rows;  // runs, of the tensor as a matrix; at most the first few
  std::vector<Range> cols;
  std::string text;
};

struct SideError {
  Score score;
  std::optional<Location> location{};
  bool proven = false;  // beyond the worst-case bound
};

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
  std::string stage;
  Phase phase = Phase::forward;
  bool is_result = true;
  bool has_tokens = false;  // an activation or its gradient, which the next layer takes
  DType dtype = DType::fp32;
  DType sharded_dtype = DType::fp32;
  Shape shape;
  std::string layout;
  Verdict verdict = Verdict::identical;
  bool inherited = false;
  std::optional<Finding> disagreement;  // of an inherited activation's replicas
  Difference difference;
  double relative_difference = 0;  // rms difference over rms value
  std::optional<double>
      factor;  // the best fit of sharded = factor * unsharded, for a large operand
  std::optional<SideError> unsharded;
  std::optional<SideError> sharded;
  std::optional<Suggestion> suggested;
  std::optional<DifferenceMap> map;

  [[nodiscard]] bool unsharded_is_wrong() const { return unsharded && unsharded->location; }
};

struct StageSummary {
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
  std::vector<ReportedCause> causes;
  std::vector<StageSummary> stages;
  std::optional<std::string> first_different;
  std::optional<std::string> first_faulty;
  std::optional<Jump> jump;
  Strings notes;
};

[[nodiscard]] Judgement judge(const Evidence& evidence, const JudgeOptions& options,
                              bool with_maps = true);

// Records a cause, or adds the tensor or side to the entry that it already has.
void report_cause(std::vector<ReportedCause>& causes, ReportedCause cause);

[[nodiscard]] Tolerance tolerance_in_force(const JudgeOptions& options, DType a, DType b);

}  // namespace shardiff
