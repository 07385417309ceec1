#pragma once

#include "shardiff/trace/step_judgement.hpp"
#include "status.hpp"

namespace shardiff {

// The difference through one step's forward and backward passes, at a bounded number of points.
// The tensor called `named` and its neighbours are among them.
[[nodiscard]] std::vector<DepthPoint> depth_profile(const Matcher& matcher,
                                                    const MatchStatuses& statuses, Index step,
                                                    const std::string& named);

}  // namespace shardiff
