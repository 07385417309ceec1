#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/ops/operator.hpp"

// Folders that shardiff_capture.py writes: rankN.safetensors, with tensors named LAYER/ROLE.
namespace shardiff {

struct Capture {
  std::vector<TensorMap> ranks;
  std::vector<Stage> stages;
  Layouts layouts;
  Json settings;
  Strings notes;
};

// The files of a capture, in rank order.
[[nodiscard]] Strings capture_files(const std::string& folder);

[[nodiscard]] Capture read_capture(const Strings& files);

}  // namespace shardiff
