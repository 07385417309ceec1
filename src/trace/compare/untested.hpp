#pragma once

#include "../context.hpp"

// Results can agree without having been tested. This keeps count of what the steps did test.
namespace shardiff {

class TestedSoFar {
 public:
  // With the step's gradients as the context's ends.
  void add_step(const DiagnosisContext& context, const Ends& updates);
  void add_gaps(const DiagnosisContext& context, StepJudgement& judgement) const;
  // Whether the parameter had changed before the latest step began.
  [[nodiscard]] bool has_run_changed(const std::string& name) const;

 private:
  struct Parameter {
    bool has_gradient = false;  // in some step, more than noise
    bool is_blocked = true;     // it was exactly zero in each
    bool was_stepped = false;   // with a gradient
    std::optional<Index> changed_in{};
    bool has_unknown_order = false;
  };
  [[nodiscard]] Strings names_where(const std::function<bool(const Parameter&)>& holds) const;

  std::map<std::string, Parameter> parameters_;
  Strings order_;
  Strings unreduced_;
  Index step_ = 0;
};

}  // namespace shardiff
