#include "shardiff/study/check.hpp"

#include <algorithm>

#include "shardiff/config/options.hpp"
#include "shardiff/config/values.hpp"
#include "shardiff/numeric/error.hpp"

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

std::string assumption_note(const Case& config, const Json& given) {
  Strings assumed;
  const bool block = config.op == "block";
  if ((block || config.op.ends_with("norm")) && !given.contains("eps"))
    assumed.push_back(fmt::format("--eps {:g}", config.constants.eps));
  if (block || config.op == "clip" || config.op == "grad-sync") {
    if (!given.contains("max-norm"))
      assumed.push_back(fmt::format("--max-norm {:g}", config.constants.max_norm));
    if (!given.contains("norm-type")) assumed.emplace_back("--norm-type 2");
  }
  return assumed.empty() ? "" : fmt::format("Assumed {}.", joined(assumed, " and "));
}

std::vector<TensorFile> read_all(const Strings& files, Strings& warnings) {
  if (std::ssize(files) > kMaxRanks + 1)
    throw InputError("{} ranks were given; the limit is {}", files.size() - 1, kMaxRanks);
  std::vector<TensorFile> read;
  for (const auto& path : files) {
    read.push_back(read_tensor_file(path));
    warnings.insert(warnings.end(), read.back().warnings.begin(), read.back().warnings.end());
  }
  return read;
}

}  // namespace

std::vector<std::pair<std::string, std::string>> assignments(const Json& config,
                                                             const std::string& key) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string item : config.value(key, Json::array())) {
    const auto equals = key == "layout" ? item.rfind('=') : item.find('=');
    if (equals == std::string::npos || equals == 0)
      throw InputError("--{} takes NAME=VALUE, not '{}'", key, item);
    pairs.emplace_back(item.substr(0, equals), item.substr(equals + 1));
  }
  return pairs;
}

Layouts layouts_from(const Json& config) {
  Layouts layouts;
  for (const auto& [name, layout] : assignments(config, "layout"))
    layouts[name] = parse_layout(layout);
  return layouts;
}

Strings in_rank_order(Strings files) {
  // Only names that differ in nothing but digits have an order of their own.
  const auto stem = [](std::string name) {
    return std::erase_if(name, [](unsigned char c) { return std::isdigit(c) != 0; }), name;
  };
  if (files.size() > 2 && std::all_of(files.begin() + 1, files.end(), [&](const auto& name) {
        return stem(name) == stem(files[1]);
      })) {
    std::stable_sort(files.begin() + 1, files.end(), natural_less);
  }
  return files;
}

Json check_files(const Strings& files, const Json& config) {
  Case settings = parse_case(config);
  const Operator& op = find_operator(settings.op);
  settings.op = op.name;
  settings.ranks = std::max<Index>(std::ssize(files) - 1, 1);
  Evidence evidence{.stages = op.stages(settings), .layouts = layouts_from(config)};
  Strings notes;
  std::map<std::string, bool> used;
  for (auto& file : read_all(files, notes))
    evidence.ranks.push_back(renamed(std::move(file.tensors), config, used));
  for (const auto& [name, found] : used) {
    if (!found) throw InputError("--name: no file has a tensor named '{}'", name);
  }
  evidence.full = std::move(evidence.ranks.front());
  evidence.ranks.erase(evidence.ranks.begin());
  for (const auto& [pattern, layout] : evidence.layouts) {
    const auto matches = [&, wanted = pattern](const auto& entry) {
      return name_matches(wanted, entry.first);
    };
    if (std::ranges::none_of(evidence.full, matches))
      throw InputError("--layout: the unsharded file has no tensor named '{}'", pattern);
  }
  const Layouts usual_layouts = op.layouts(settings);
  for (const auto& [name, tensor] : evidence.full) {
    const auto usual = layout_for(usual_layouts, name);
    const auto pieces = pieces_of(evidence.ranks, name);
    if (usual && !layout_for(evidence.layouts, name) && !pieces.empty() &&
        (pieces.front().tensor.dimensions() == 1))
      evidence.layouts[name] = *usual;
  }
  if (const std::string note = assumption_note(settings, config); !note.empty())
    notes.push_back(note);

  const Judgement judgement = judge(evidence, settings.judge);
  Json resolved = config;
  resolved.update({{"op", op.name},
                   {"eps", settings.constants.eps},
                   {"max-norm", settings.constants.max_norm}});
  Json report = new_report("check", resolved, {});
  const TensorJudgement& first =
      *std::ranges::find(judgement.tensors, true, &TensorJudgement::is_result);
  report["problem"] = fmt::format(
      "check {}  {} {}  {}  {}", op.name, first.name, shape_text(first.shape), name_of(first.dtype),
      evidence.ranks.empty() ? "one side" : counted(settings.ranks, "rank"));
  report["one_side"] = evidence.ranks.empty();
  add_judgement(report, judgement, op.name == "block");
  add_notes(report, notes);
  return report;
}

Json check_norms(const std::string& expected, const std::string& actual, const Json& config) {
  if (!config.contains("ranks") || !config.contains("dtype"))
    throw InputError("--norms needs --ranks and --dtype, the dtype in which the norm was taken");
  const Case settings = parse_case(config);
  if (settings.op != "clip") throw InputError("--norms is for check clip");
  Json report = new_report("check", overlaid(config, {{"norms", {expected, actual}}}), {});
  report["problem"] = fmt::format("check clip  norms {} and {}  {}  {}", expected, actual,
                                  name_of(settings.dtype), counted(settings.ranks, "rank"));
  add_norms(report,
            judge_logged_norms({expected, actual, settings.ranks, storage_of(settings.dtype),
                                settings.elements, settings.constants.norm_type}));
  add_notes(report, {"This takes the gradients themselves to be equal up to a few roundings. To "
                     "test that, and to confirm a cause, save them for check clip."});
  return report;
}

Json compare_report(const Strings& files, const Json& config) {
  const CompareOptions options{parse_case(config).judge, config.value("only", Strings{}),
                               layouts_from(config), config.value("bitwise", false),
                               config.value("equal-nan", false)};
  Strings warnings;
  auto actual = read_all(files, warnings);
  const TensorFile expected = std::move(actual.front());
  actual.erase(actual.begin());
  const Comparison comparison = compare_files(expected, actual, options);
  Json report = new_report("compare", config, {});
  report["problem"] =
      fmt::format("compare  {}{}", counted(std::ssize(comparison.tensors), "tensor"),
                  actual.size() > 1 ? "  " + counted(std::ssize(actual), "rank") : "");
  add_comparison(report, comparison);
  add_notes(report, warnings);
  return report;
}

}  // namespace shardiff
