#pragma once

#include "shardiff/report/bodies.hpp"
#include "shardiff/study/capture.hpp"

// What captures show and what they lack, apart from any values.
namespace shardiff {

struct CaptureAccount {
  std::vector<Missing> missing;
  std::vector<LostGradient> lost_gradients;
  std::set<std::string> layers;            // of either capture, but for those left out on purpose
  std::set<std::string> skipped;           // likewise: layers with no reference
  std::map<std::string, bool> parameters;  // likewise, with whether either side got a gradient
};

[[nodiscard]] CaptureAccount account_for(const Capture& alone);
// Takes out of both the gradients that one of them lacks.
[[nodiscard]] CaptureAccount account_for(Capture& full, Capture& sharded);

// How much was compared, and the least difference in it that was sure to be found.
[[nodiscard]] CoverageEntry coverage_of(const CaptureAccount& account, const Evidence& evidence,
                                        const Judgement& judgement);

}  // namespace shardiff
