#pragma once

#include "shardiff/judge/diagnosis.hpp"
#include "shardiff/trace/step.hpp"

// The verdict on two captured training steps, as plain data.
namespace shardiff {

// Which parts of a tensor are wrong, along one axis. Each strip has a character for each run of
// indices: 0 to 9 for the share of them that is wrong, or a dot if the strip has none of them.
struct FaultMap {
  std::string axis{};  // such as token or column
  Index extent = 0;
  Strings labels{};  // of the strips, such as "rank 1"
  Strings strips{};
};

// Where a fault first shows. Rows and columns are those of the unsharded tensor.
struct FaultPlace {
  std::string module{};  // or loss, clip or optimizer
  std::string tensor{};
  std::string pass{};  // start, forward, backward or update
  Index step = 1;
  std::vector<Index> ranks{};
  std::string rows{};
  std::string columns{};
  std::optional<double> difference{};  // relative
  std::optional<double> factor{};      // if that is all that differs
  std::string observation{};
  std::vector<FaultMap> maps{};
};

// How far apart the two sides are in one module's tensor, relative to its size.
struct DepthPoint {
  std::string tensor{};
  std::string pass{};
  std::optional<double> twins{};
  std::optional<double> real{};
};

struct ErrorSource {
  std::string module{};  // with * for a layer's number
  std::string pass{};
  double share = 0;
};

// Why two runs whose twins agree have other bits. All of it is of the first step.
struct RoundingAccount {
  std::optional<std::string> first_different{};  // a tensor
  std::vector<ErrorSource> sources{};
  std::string measured_on{};       // gradients or outputs
  std::array<double, 2> errors{};  // of each side against its twins, relative
  std::optional<std::string> more_accurate{};
  std::map<std::string, double> tolerances{};  // on the norm, for loss, outputs and gradients
  Strings all_noise{};                         // gradients that no tolerance covers
};

struct EndResult {
  std::string name{};
  std::string kind{};  // parameter, buffer, gradient, update or output
  Index step = 1;
  Verdict verdict = Verdict::identical;
  double difference = 0;
  double limit = 0;
};

struct LostTwin {
  std::string side{};
  std::string what{};
  Strings modules{};
};

struct Compared {
  Index compared = 0;
  Index total = 0;
};

struct StepJudgement {
  Verdict verdict = Verdict::identical;
  bool has_twins = false;
  bool twins_agree = false;  // every end result was compared, to the twins' own precision
  Index steps = 0;
  std::optional<FaultPlace> place;
  std::vector<Finding> causes;
  std::vector<EndResult> results;
  std::vector<DepthPoint> depth;  // in the order of execution
  std::optional<RoundingAccount> rounding;
  std::vector<LostTwin> lost_twins;
  Index near_ties = 0;
  Compared modules, parameters, gradients, updates;
  double sensitivity = 0;
  bool is_in_doubt = false;  // the runs part, for a reason that proves no fault
  // For each module and side, how far its real values and gradients are from their twins at most.
  std::map<std::string, std::array<double, 2>> real_errors;
  std::vector<Missing> missing;
  Strings notes;
};

// `is_wanted` says which modules the user did not leave out. Layers that a rank numbers from zero
// are given the reference's numbers.
[[nodiscard]] StepJudgement judge_steps(const Steps& reference, Steps& candidate,
                                        const std::function<bool(const std::string&)>& is_wanted);

// The extents in which an index may be a token's id, and so must stay out of a report.
[[nodiscard]] std::set<Index> vocabulary_sizes(const Steps& steps);

// Whether every rank made the same calls as the reference's first, on the same data.
[[nodiscard]] bool ran_alike(const Steps& reference, const Steps& candidate);

}  // namespace shardiff
