#pragma once

#include <functional>

#include "shardiff/capture/graph.hpp"

// How far two correct runs may be apart at some point of a step.
namespace shardiff {

struct Noise {
  double size = 0;    // the largest relative difference, or rounding, that has come before
  bool lost = false;  // a twin was taken from real values, so it carries all of their error

  void include(const Noise& other);
  // `real_error` is how far the real values are from their twins.
  [[nodiscard]] double limit(double growth, double real_error) const;
};

// The largest relative error of one rounding of any of the graph's values.
[[nodiscard]] double coarsest_unit(const StepGraph& graph);

// An error that is magnified shrinks in proportion to the rounding. At a square root of zero, as on
// the diagonal of cdist, it shrinks only with the rounding's square root, which is the worst case.
[[nodiscard]] double twin_error_at_most(double real_error, double unit);

// The rounding that has entered one side's twins, carried along the edges of its graph. With no
// twins, every recorded value has lost its own.
class NoiseSources {
 public:
  // Noise ends at a value that `is_compared`, since its comparison then says what it hands on.
  NoiseSources(const StepGraph& graph, const StepGraph& other_side,
               const std::function<bool(const StepValue&)>& is_compared);

  [[nodiscard]] Noise in(const StepValue& value) const { return reaching_[value.node]; }
  [[nodiscard]] Noise in(const ShardSummary& piece) const;
  // What enters outside the forward and backward passes of a step.
  [[nodiscard]] Noise in_update(Index step, const std::string& dtype) const;
  // What single numbers bring that enter there.
  [[nodiscard]] Noise in_numbers(Index step) const;
  // A constant that both sides have was rounded alike.
  [[nodiscard]] bool brings_rounding(const StepEvent& event) const;

 private:
  [[nodiscard]] bool loses_twin(const StepEvent& event) const;
  void carry_along_edges();

  const StepGraph& graph_;
  std::set<double> other_constants_;
  std::map<Index, double> earlier_;  // by their events' nodes: tensors that were rounded otherwise
  bool exports_ = false;
  std::vector<bool> ends_here_;  // for each node
  std::vector<Noise> reaching_;
};

}  // namespace shardiff
