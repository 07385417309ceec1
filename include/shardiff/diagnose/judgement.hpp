#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardiff/diagnose/options.hpp"
#include "shardiff/diagnose/score.hpp"
#include "shardiff/ops/operator.hpp"

// What goes into a judgement and what comes out, as plain data.
namespace shardiff {

// Evidence that a pass would need, and how to get it.
struct Missing {
  std::string what;
  std::string remedy;
};

// A gradient that one side has and the other has not, or has with NaN or infinity.
struct LostGradient {
  std::string stage;
  std::string tensor;
  std::string side;  // that lacks it
  std::string evidence;
  DType dtype;
  Shape shape;
  bool non_finite = false;
};

struct Evidence {
  std::vector<Stage> stages;
  TensorMap full;
  std::vector<TensorMap> ranks;  // empty to judge `full` alone
  Layouts layouts{};
  SideHints unsharded{};
  SideHints sharded{};
  bool sharded_alone = false;  // `full` only gives the shapes
  bool layered = false;   // a stage's activations come from earlier ones, which answer for them
  bool captured = false;  // steps that were not captured may lie between the stages
  std::vector<Missing> missing{};
  std::vector<LostGradient> lost_gradients{};
};

// A hypothesis that was tested and held.
struct Finding {
  Cause cause;
  std::string evidence;
  std::map<std::string, double> fit{};
  std::string remedy{};  // in place of the cause's usual one
  // If it is not given: a fault is named for its values, and rounding for the noise that it
  // permits.
  std::optional<Basis> basis{};

  [[nodiscard]] Basis rests_on() const {
    return basis.value_or(is_fault(verdict_of(cause)) ? Basis::recomputed : Basis::allowed);
  }
};

struct ReportedCause {
  Finding finding;
  std::string side;  // unsharded, sharded or both
  Strings tensors;   // the first is where it starts
  std::string stage{};
  bool allowed = false;             // by --allow
  bool allowance = false;           // it changes what a result is held to
  std::set<std::string> further{};  // the tensors after the first, for looking them up
};

struct Location {
  Index elements = 0;
  std::vector<Index> ranks;
  std::vector<Range> rows;  // runs, of the tensor as a matrix; at most the first few
  std::vector<Range> cols;
  std::string text;
  bool observed = false;  // the text ends with what the values match
};

struct SideError {
  Score score;
  std::optional<Location> location{};
  bool proven = false;            // beyond the worst-case bound
  std::optional<Score> strict{};  // where `score` is that of an allowance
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
  double least_jump = 0;  // the largest difference between two layers that would have passed
  std::vector<Missing> missing;
  // Results of two captures that are off in the same way, each with any cause.
  std::vector<std::pair<std::string, std::string>> shared_inaccuracies;
  Strings notes;
};

[[nodiscard]] Judgement judge(const Evidence& evidence, const JudgeOptions& options,
                              bool with_maps = true);

// Records a cause, or adds the tensor or side to the entry that it already has.
void report_cause(std::vector<ReportedCause>& causes, ReportedCause cause);

[[nodiscard]] Tolerance tolerance_in_force(const JudgeOptions& options, DType a, DType b);

}  // namespace shardiff
