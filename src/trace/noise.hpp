#pragma once

#include "shardiff/trace/step.hpp"

// How far two correct runs may be apart at some point of a step.
namespace shardiff {

struct Noise {
  double size = 0;    // the largest relative difference, or rounding, that has come before
  bool lost = false;  // a twin was taken from real values, so it carries all of their error

  void include(const Noise& other);
  // `real_error` is how far the real values are from their twins.
  [[nodiscard]] double limit(double growth, double real_error) const;
};

// The rounding that entered the twins between a tensor and its recorded ancestors.
class NoiseSources {
 public:
  NoiseSources(const Steps& steps, const Steps& other_side);
  [[nodiscard]] Noise entering(const Ancestry& from, const std::string& dtype, Index rank) const;
  // What enters outside the forward and backward passes of a step.
  [[nodiscard]] Noise in_update(Index step, const std::string& dtype) const;
  // What single numbers bring that enter there.
  [[nodiscard]] Noise in_numbers(Index step) const;
  [[nodiscard]] bool loses_twin(const StepEvent& event) const;
  // A constant that both sides have was rounded alike.
  [[nodiscard]] bool brings_rounding(const StepEvent& event) const;

 private:
  const Steps& steps_;
  std::set<double> other_constants_;
  bool exports_ = false;
  std::vector<Noise> by_rank_;
  Noise anywhere_;
};

}  // namespace shardiff
