#pragma once

#include <set>

#include "shardiff/capture/graph.hpp"
#include "shardiff/config/json.hpp"
#include "shardiff/judge/judgement.hpp"

// Folders that capture() writes. docs/capture-format.md describes them.
namespace shardiff {

struct Capture {
  std::vector<TensorMap> ranks;
  std::vector<Layer> layers;
  std::vector<Layer> sampled_layers;  // each with a few tokens and outputs of a rank's own
  Index left_out = 0;                 // calls of layers that were not stored whole
  Layouts layouts;
  Json settings;
  Strings notes;

  std::optional<StepGraph> graph;  // unless it holds only layers
  Strings only;                    // the patterns that limited it
  Strings unseen;                  // layers that ran, and whose weight could not be read
  Strings skipped;                 // layers that compute something for which there is no reference
  // Why it ended early, such as "rank 1 raised RuntimeError before it ended".
  std::optional<Missing> incomplete;
  std::string run;  // what its ranks' files have in common. Empty if they do not say

  [[nodiscard]] bool wanted(const std::string& module) const {
    return is_selected(only, shown_name(module));
  }
};

// The files of a capture, in rank order.
[[nodiscard]] Strings capture_files(const std::string& folder);

// If it is incomplete, only what every rank got to save is kept.
[[nodiscard]] Capture read_capture(const Strings& files);

// The layers' own tensors as a graph, with no twins. Each layer is a call of its own, and what lay
// between two of them is unknown. Format 1 has no more, and neither has a step that was cut short.
[[nodiscard]] StepGraph graph_of_layers(const Capture& capture);

// A module's later calls are NAME#2, NAME#3 and so on.
[[nodiscard]] inline std::string module_of(const std::string& layer) {
  return layer.substr(0, layer.rfind('#'));
}

}  // namespace shardiff
