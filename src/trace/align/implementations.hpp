#pragma once

#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// What it took to make two implementations of one model comparable. Nothing, for the same code.
struct Alignment {
  std::vector<PairedWeights> mapping;
  std::optional<SharedTokens> tokens;
  std::optional<std::size_t> trainer;  // a side of which only the first forward passes were kept
  bool has_other_modules = false;
};

// The candidate is put into the reference's names, and rows that only one side has are marked.
[[nodiscard]] Alignment align_implementations(StepGraph& reference, StepGraph& candidate);

}  // namespace shardiff
