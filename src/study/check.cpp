#include "shardiff/study/check.hpp"

#include <algorithm>

#include "check_advice.hpp"
#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/clip/settings.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/given_files.hpp"

namespace shardiff {
namespace {

// --name input=hidden_states renames one tensor, and --name grad.=model.grads. a whole prefix.
TensorMap renamed(TensorMap tensors, const Json& config, std::map<std::string, bool>& used) {
  TensorMap result;
  const TensorMap original = tensors;
  for (const auto& [role, name] : assignments(config, "name")) {
    const Strings suffixes =
        role.ends_with('.') ? names_after(name, original) : Strings(original.count(name), "");
    used[name] = used[name] || !suffixes.empty();
    for (const auto& suffix : suffixes) {
      result[role + suffix] = original.at(name + suffix);
      tensors.erase(name + suffix);
    }
  }
  result.merge(tensors);
  return result;
}

// --dtype: an fp32 tensor is taken as that dtype on a side where every value of it is one.
void undo_widening(std::span<TensorMap> side, DType dtype) {
  std::map<std::string, bool> was_widened;
  for (const auto& tensors : side) {
    for (const auto& [name, tensor] : tensors) {
      bool& so_far = was_widened.try_emplace(name, true).first->second;
      so_far = so_far && tensor.dtype() == DType::fp32 && holds_only(dtype, tensor);
    }
  }
  for (auto& tensors : side) {
    for (auto& [name, tensor] : tensors) {
      if (was_widened.at(name)) tensor = converted(tensor, dtype);
    }
  }
}

}  // namespace

Report check_files(const Strings& files, const Json& config) {
  Case settings = parse_case(config);
  const Operator& op = find_operator(settings[kOp]);
  settings.set(kRanks, std::max<Index>(std::ssize(files) - 1, 1));
  Evidence evidence{
      .layers = op.layers(settings), .layouts = layouts_from(config), .chain = op.chain};
  Strings notes;
  std::map<std::string, bool> used;
  for (auto& file : read_all(files, notes))
    evidence.ranks.push_back(renamed(std::move(file.tensors), config, used));
  for (const auto& [name, found] : used) {
    if (!found) throw InputError("--name: no file has a tensor named '{}'", name);
  }
  evidence.full = std::move(evidence.ranks.front());
  evidence.ranks.erase(evidence.ranks.begin());
  if (config.contains("dtype")) {
    undo_widening({&evidence.full, 1}, settings[kDtype]);
    undo_widening(evidence.ranks, settings[kDtype]);
  }
  for (const auto& [pattern, layout] : evidence.layouts) {
    const auto matches = [&, wanted = pattern](const auto& entry) {
      return name_matches(wanted, entry.first);
    };
    if (std::ranges::none_of(evidence.full, matches))
      throw InputError("--layout: the unsharded file has no tensor named '{}'", pattern);
  }
  if (op.arrange) op.arrange(evidence);
  const Layouts usual_layouts = op.layouts(settings);
  for (const auto& [name, tensor] : evidence.full) {
    const auto usual = layout_for(usual_layouts, name);
    const auto pieces = chunks_of(evidence.ranks, name);
    if (usual && !layout_for(evidence.layouts, name) && !pieces.empty() &&
        (pieces.front().tensor.dimensions() == 1))
      evidence.layouts[name] = *usual;
  }
  if (const std::string note = assumption_note(op, settings, config); !note.empty())
    notes.push_back(note);

  Judgement judgement = judge(evidence, judge_settings(settings));
  question_assumptions(evidence, settings, config, judgement);
  Json resolved = config;
  // Every report of check has these, and diff lines reports up by their settings.
  const Json all = settings_of(settings);
  for (const char* key : {"op", "eps", "max-norm"}) resolved[key] = all.at(key);
  Report report = new_report("check", resolved, {});
  const TensorJudgement& first =
      *std::ranges::find(judgement.tensors, true, &TensorJudgement::is_result);
  report.problem = fmt::format(
      "check {}  {} {}  {}  {}", op.name, first.name, shape_text(first.shape), name_of(first.dtype),
      evidence.ranks.empty() ? "one side" : counted(settings[kRanks], "rank"));
  add_judgement(report, judgement, op.chain != Chain::none).one_side = evidence.ranks.empty();
  add_notes(report, notes);
  return report;
}

Report check_norms(const std::string& expected, const std::string& actual, const Json& config) {
  if (!config.contains("ranks") || !config.contains("dtype"))
    throw InputError("--norms needs --ranks and --dtype, the dtype in which the norm was taken");
  const Case settings = parse_case(config);
  if (settings[kOp] != "clip") throw InputError("--norms is for check clip");
  Report report = new_report("check", overlaid(config, {{"norms", {expected, actual}}}), {});
  report.problem = fmt::format("check clip  norms {} and {}  {}  {}", expected, actual,
                               name_of(settings[kDtype]), counted(settings[kRanks], "rank"));
  add_norms(report,
            judge_logged_norms({expected, actual, settings[kRanks], storage_of(settings[kDtype]),
                                settings[kElements], settings[kNormType]}));
  add_notes(report, {"This takes the gradients themselves to be equal up to a few roundings. To "
                     "test that, and to confirm a cause, save them for check clip."});
  return report;
}

}  // namespace shardiff
