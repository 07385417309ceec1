#pragma once

#include <set>

#include "shardiff/config/json.hpp"
#include "shardiff/judge/judgement.hpp"
#include "shardiff/trace/step.hpp"

// Folders that capture() writes. docs/capture-format.md describes them.
namespace shardiff {

struct CapturedParameter {
  // Each on any rank.
  bool frozen = false;
  bool got_gradient = false;
  bool non_finite = false;  // in its final .grad
};

struct Capture {
  std::vector<TensorMap> ranks;
  std::vector<Layer> layers;
  Layouts layouts;
  Json settings;
  Strings notes;

  std::optional<Steps> steps;  // from format 2 on

  // What format 1 knows beyond its layers, if `has_account`. Format 2 has `only` too.
  bool has_account = false;
  Strings only;                                         // the patterns that limited it
  std::map<std::string, CapturedParameter> parameters;  // all that `only` covers, by name
  std::set<std::string> frozen;      // LAYER/weight and LAYER/bias that needed no gradient
  std::set<std::string> unseen;      // layers that ran, and whose weight could not be read
  std::set<std::string> recomputed;  // layers that ran again in the backward pass
  std::set<std::string> skipped;  // layers that compute something for which there is no reference
  // Why it ended early, such as "rank 1 raised RuntimeError before it ended".
  std::optional<Missing> incomplete;
  std::string run;  // what its ranks' files have in common. Empty if they do not say

  [[nodiscard]] bool wanted(const std::string& module) const { return is_selected(only, module); }
};

// The files of a capture, in rank order.
[[nodiscard]] Strings capture_files(const std::string& folder);

// If it is incomplete, only what every rank got to save is kept.
[[nodiscard]] Capture read_capture(const Strings& files);

// A module's later calls are NAME#2, NAME#3 and so on.
[[nodiscard]] inline std::string module_of(const std::string& layer) {
  return layer.substr(0, layer.rfind('#'));
}

}  // namespace shardiff
