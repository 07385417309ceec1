#include "check_advice.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/config/values.hpp"
#include "shardiff/ops/clip/settings.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

std::string flag_that_would_fit(const Finding& finding, const Case& config, const Json& given) {
  const auto advice = [&](const char* key, double fitted) {
    return given.contains(key) ? ""
                               : fmt::format(
                                     "No --{0} was given. If your code uses {1:.3g}, check again "
                                     "with --{0} {1:.3g}.",
                                     key, fitted);
  };
  if (finding.cause == Cause::wrong_epsilon && finding.fit.contains("eps"))
    return advice("eps", finding.fit.at("eps"));
  if (finding.cause == Cause::wrong_scale && finding.tensors.front().starts_with("clipped."))
    return advice("max-norm", finding.fit.at("factor") * config[kMaxNorm]);
  return "";
}

// Tensors are often saved with .float(), which hides the arithmetic that made them.
std::string widening_note(const Evidence& evidence, const Judgement& judgement) {
  for (const auto& tensor : judgement.tensors) {
    if (!tensor.is_result || tensor.dtype != DType::fp32 || !tensor.unsharded_is_wrong()) continue;
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      if (!holds_only(dtype, evidence.full.at(tensor.name))) continue;
      return fmt::format(
          "'{0}' is saved as fp32, but holds only {1} values. If it was computed in {1}, check "
          "again with --dtype {1}.",
          tensor.name, name_of(dtype));
    }
  }
  return "";
}

// An unsharded result that no cause explains is more often misread than miscomputed.
std::string misreading_note(const Evidence& evidence, const Judgement& judgement) {
  const auto unexplained =
      std::ranges::find_if(judgement.tensors, [&](const TensorJudgement& tensor) {
        const auto explains = [&](const Finding& finding) {
          return finding.side != "sharded" && finding.is_fault() &&
                 std::ranges::count(finding.tensors, tensor.name) > 0;
        };
        return tensor.unsharded_is_wrong() && std::ranges::none_of(judgement.causes, explains);
      });
  if (unexplained == judgement.tensors.end()) return "";

  Strings unused;
  for (const auto& [name, tensor] : evidence.full) unused.push_back(name);
  for (const auto& layer : evidence.layers) {
    const TensorMap own = tensors_under(layer.prefix, evidence.full);
    for (const auto& role : own.empty() ? std::vector<Role>{} : layer.formula->roles(own))
      std::erase(unused, layer.prefix + role.name);
  }
  return fmt::format(
      "The unsharded {} is off too, so the files may have been misread. Check the operator, that "
      "linear weights are [out, in], and that any bias is named bias.{}",
      unexplained->name,
      unused.empty() ? "" : fmt::format(" Not used: {}; --name maps a name.", listed(unused, 4)));
}

}  // namespace

std::string assumption_note(const Operator& op, const Case& config, const Json& given) {
  const Json used = settings_of(config);
  Strings assumed;
  for (const AnyOption* option : op.assumed) {
    const std::string key(option->key);
    if (!given.contains(key))
      assumed.push_back(fmt::format("--{} {}", key, setting_text(used.at(key))));
  }
  return assumed.empty() ? "" : fmt::format("Assumed {}.", joined(assumed, " and "));
}

void question_assumptions(const Evidence& evidence, const Case& config, const Json& given,
                          Judgement& judgement) {
  for (auto& finding : judgement.causes) {
    if (finding.side != "sharded" && finding.remedy.empty())
      finding.remedy = flag_that_would_fit(finding, config, given);
  }
  if (!is_fault(judgement.verdict)) return;
  for (const auto& note :
       {widening_note(evidence, judgement), misreading_note(evidence, judgement)}) {
    if (!note.empty()) judgement.notes.push_back(note);
  }
}

}  // namespace shardiff
