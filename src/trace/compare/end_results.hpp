#pragma once

#include "../align/parameters.hpp"
#include "../align/rows.hpp"

// Gradients and updates, step by step.
namespace shardiff {

class EndJudge {
 public:
  EndJudge(const Matcher& matcher, const ShardIndex& in_reference, const ShardIndex& in_candidate,
           const std::vector<SharedParameter>& parameters);

  // Those that either side has, that could be read on both, and that are not left over.
  [[nodiscard]] Ends gradients(Index step, std::vector<gap::Any>& gaps);
  // One that no optimizer gets, in a step in which others are used.
  [[nodiscard]] bool is_left_over(const std::string& name) const {
    return left_over_.contains(name);
  }
  [[nodiscard]] Ends updates(Index step);
  // How far apart the updates so far have left the parameters.
  [[nodiscard]] const Noise& parameter_noise() const { return parameter_noise_; }
  // How far correct updates may have moved it apart. For any other name, all of them together.
  [[nodiscard]] double drift_of(const std::string& name) const;

 private:
  using Pair = std::array<Whole, 2>;
  [[nodiscard]] std::optional<Pair> wholes(const SharedParameter& parameter,
                                           ShardSummary::Kind kind, Index step,
                                           bool unclipped = false) const;
  [[nodiscard]] Noise noise_before(const Pair& pair) const;
  void test_before_clip(Ends& gradients, Index step, std::vector<gap::Any>& gaps) const;
  void look_past_clip(Ends& gradients, Index step) const;

  const Matcher& matcher_;
  std::array<const ShardIndex*, 2> pieces_;
  const std::vector<SharedParameter>& parameters_;
  std::set<std::pair<std::string, Index>> unread_;
  std::vector<double> gradient_gaps_;  // of the latest step, for each parameter
  std::vector<double> drift_;          // how far those may have moved it by now
  std::vector<bool> has_gradient_;     // in any step so far, more than noise
  std::vector<std::array<std::string, 2>> stepped_in_;
  std::vector<EndSums> latest_;  // the reference's values
  std::set<std::string> left_over_;
  Noise parameter_noise_;
};

}  // namespace shardiff
