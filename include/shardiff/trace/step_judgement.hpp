#pragma once

#include "shardiff/judge/diagnosis.hpp"
#include "shardiff/trace/step.hpp"

// The verdict on two captured training steps, as plain data.
namespace shardiff {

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

// Whether every rank made the same calls as the reference's first, on the same data.
[[nodiscard]] bool ran_alike(const Steps& reference, const Steps& candidate);

}  // namespace shardiff
