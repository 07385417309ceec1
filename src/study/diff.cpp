#include "shardiff/study/diff.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/report/reading.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

// What one machine got for one case.
struct CaseResult {
  std::string verdict;
  std::vector<ResultHashes> hashes;
  std::string choices;  // what the user chose that may change bits, and that the case's key lacks
};

std::string choices_of(const Report& report) {
  std::string choices;
  for (const char* key : {"collective", "algo", "unsharded.algo", "sharded.algo"})
    choices += json_text(report.config.value(key, Json())) + ' ';
  for (const auto& file : report.files) choices += file.hash;
  return choices;
}

struct CaseResults {
  std::string name;
  std::map<std::size_t, CaseResult> by_source;
};

// The settings that say what was computed, not where or how it was judged. Defaults are left
// out, so that a report from before an option existed still lines up.
std::string case_key(const Report& report) {
  // In the order of their keys, since that of the options may change.
  Json config = nlohmann::json(report.config);
  // Where a sweep varies one of these, it does tell cases apart.
  const Json point = report.point.value_or(Json::object());
  for (const char* key : {"backend", "device", "label", "timeout", "remedies", "collective",
                          "fail-on", "algo", "unsharded.algo", "sharded.algo", "inputs"}) {
    if (!point.contains(key)) config.erase(key);
  }
  if (report.command == "run") {
    const Operator& op = find_operator(config.value("op", ""));
    for (const auto& item : report.config.items()) {
      const AnyOption* option = find_option(all_options(), item.key());
      if (option != nullptr && !is_read(*option, op) && !point.contains(item.key()))
        config.erase(item.key());
    }
  }
  if (point.contains("case")) config["label"] = point["case"];
  const bool settings = report.command == "run" || report.command == "algos";
  return report.command + ' ' + config.value("op", "") + ' ' +
         (settings && !config.contains("name") ? shell_command(flags_of(all_options(), config))
                                               : json_text(config));
}

// Where a sweep's case lies on the axes that its `problem` does not show.
std::string further_axes(const Report& report) {
  Strings shown{"op", "model", "dtype"};
  for (const auto& op : operators()) {
    for (const AnyOption* size : op.kernel ? op.kernel->sizes : Options{})
      shown.emplace_back(size->key);
  }
  const Json point = report.point.value_or(Json::object());
  std::string text;
  for (const auto& [key, value] : point.items()) {
    if (std::ranges::count(shown, key) == 0)
      text += fmt::format(" {}{}", key == "case" ? "" : key + ' ', plain_text(value));
  }
  return text;
}

// Sources, grouped by equal values of `key`.
template <class Key>
std::vector<std::vector<std::size_t>> grouped(const std::vector<std::size_t>& sources, Key key) {
  std::vector<std::vector<std::size_t>> groups;
  std::map<decltype(key(0)), std::size_t> positions;
  for (const std::size_t source : sources) {
    const auto [entry, is_new] = positions.try_emplace(key(source), groups.size());
    (is_new ? groups.emplace_back() : groups[entry->second]).push_back(source);
  }
  return groups;
}

class ReportDiff {
 public:
  explicit ReportDiff(const Strings& paths)
      : environments_(paths.size()), signatures_(paths.size()) {
    std::set<std::string> taken;
    for (std::size_t source = 0; source < paths.size(); ++source) {
      const std::string name = public_path(paths[source]);
      names_.push_back(taken.insert(name).second ? name : fmt::format("{} ({})", name, source + 1));
      for_each_report(paths[source], [&](const Report& report) { add(source, report); });
    }
  }

  Report report() {
    DiffBody body{.sources = names_, .environments = differing_settings(environments_)};
    for (const auto& results : cases_) {
      if (results.by_source.size() < 2) continue;
      ++body.compared;
      const CaseChange change = compare_case(results);
      body.bits_changed += change.groups.size() > 1 ? 1 : 0;
      body.verdicts_changed += change.verdict_changed ? 1 : 0;
      if (change.groups.size() > 1 || change.verdict_changed) body.changes.push_back(change);
    }
    if (body.compared == 0)
      throw InputError(
          "these reports have no case in common: diff lines up cases whose settings are equal, "
          "apart from the backend");
    std::vector<std::size_t> all(names_.size());
    std::iota(all.begin(), all.end(), 0);
    body.agree = named(grouped(all, [&](std::size_t s) { return signatures_[s]; }));
    body.outliers.assign(outliers_.begin(), outliers_.end());
    Report report = new_report("diff", Json::object(), {});
    report.verdict = body.changes.empty() ? Outcome::same : Outcome::changed;
    report.body = std::move(body);
    const auto partial = std::ranges::count_if(cases_, [&](const CaseResults& results) {
      return results.by_source.size() < names_.size();
    });
    if (partial > 0)
      add_notes(report, {fmt::format("Missing from at least one source, or not run there: {}.",
                                     counted(partial, "case"))});
    if (has_steps_)
      add_notes(report, {"Of a training step, only the verdict and the linear, norm and clipping "
                         "layers were compared. check compares two captures in full."});
    return report;
  }

 private:
  void add(std::size_t source, const Report& report) {
    if (report.as<NotRunBody>()) return;
    auto hashes = result_hashes(report);
    const auto* judged = report.as<JudgedBody>();
    const bool is_step = judged != nullptr && judged->step;
    has_steps_ = has_steps_ || is_step;
    if (hashes.empty() && is_step)
      throw InputError("{} has no layer's bits to compare. Give the captures themselves to check",
                       names_[source]);
    if (hashes.empty()) {
      throw InputError("{} is a {} report with no results in it. For a sweep, give its folder",
                       names_[source], report.command);
    }
    for (const auto& [fact, value] : report.environment)
      entry_for(environments_[source], fact) = value;
    const std::string key = case_key(report);
    const auto [entry, is_new] = numbers_.try_emplace(key, cases_.size());
    if (is_new)
      cases_.push_back(
          {(report.problem.empty() ? key : report.problem) + further_axes(report), {}});
    cases_[entry->second].by_source[source] = {word_for(report.verdict), std::move(hashes),
                                               choices_of(report)};
  }

  [[nodiscard]] std::vector<Strings> named(
      const std::vector<std::vector<std::size_t>>& groups) const {
    std::vector<Strings> list;
    for (const auto& group : groups) {
      Strings& members = list.emplace_back();
      for (const std::size_t source : group) members.push_back(names_[source]);
    }
    return list;
  }

  // Machines with equal environments must agree. One that parts from a majority of them is suspect.
  void find_outliers(const std::vector<std::size_t>& sources, const CaseResults& results) {
    const auto set_up_of = [&](std::size_t s) {
      return std::pair(environments_[s], results.by_source.at(s).choices);
    };
    for (const auto& twins : grouped(sources, set_up_of)) {
      const auto camps =
          grouped(twins, [&](std::size_t s) { return results.by_source.at(s).hashes; });
      const std::size_t largest =
          std::ranges::max(camps, {}, &std::vector<std::size_t>::size).size();
      for (const auto& camp : camps) {
        for (const std::size_t source : camp) {
          if (camp.size() < largest) outliers_.insert(names_[source]);
        }
      }
    }
  }

  CaseChange compare_case(const CaseResults& results) {
    std::vector<std::size_t> sources;
    Strings verdicts;
    for (const auto& [source, result] : results.by_source) {
      sources.push_back(source);
      verdicts.push_back(result.verdict);
    }
    const auto groups =
        grouped(sources, [&](std::size_t s) { return results.by_source.at(s).hashes; });
    for (std::size_t group = 0; sources.size() == names_.size() && group < groups.size(); ++group) {
      for (const std::size_t source : groups[group])
        signatures_[source] = hash_of(signatures_[source] + std::to_string(group));
    }
    find_outliers(sources, results);
    std::map<ResultHashes, std::size_t> holders;
    for (const auto& [source, result] : results.by_source) {
      for (const auto& hashes : std::set(result.hashes.begin(), result.hashes.end()))
        ++holders[hashes];
    }
    Strings tensors;
    for (const auto& result : results.by_source.begin()->second.hashes) {
      if (holders.at(result) < sources.size()) tensors.push_back(result.name);
    }
    return {results.name, tensors, named(groups), verdicts,
            std::set(verdicts.begin(), verdicts.end()).size() > 1};
  }

  Strings names_;
  std::vector<Environment> environments_;

  Strings signatures_;  // of which camp a source was in, over the cases that all of them have
  std::map<std::string, std::size_t> numbers_;
  std::vector<CaseResults> cases_;
  std::set<std::string> outliers_;
  bool has_steps_ = false;
};

}  // namespace

std::vector<ResultHashes> result_hashes(const Report& report) {
  std::vector<ResultHashes> hashes;
  const auto add = [&](const TensorEntry& tensor) {
    if (tensor.hash) hashes.push_back({tensor.name, tensor.hash->unsharded, tensor.hash->sharded});
  };
  if (const auto* judged = report.as<JudgedBody>()) {
    for (const auto& tensor : judged->tensors) {
      if (tensor.role == "result") add(tensor);
    }
  } else if (const auto* compared = report.as<ComparedBody>()) {
    std::ranges::for_each(compared->tensors, add);
  } else if (const auto* algorithms = report.as<AlgorithmsBody>()) {
    for (const auto& gemm : algorithms->gemms) {
      const std::string key = gemm_key(parse_word<Pass>(gemm.pass), gemm.m, gemm.n, gemm.k);
      for (const auto& group : gemm.classes) {
        if (std::ranges::count(group.algorithms, gemm.chosen) > 0)
          hashes.push_back({gemm.side + ' ' + key, group.hash, group.hash});
      }
    }
  }
  return hashes;
}

DifferingSettings differing_settings(const std::vector<Environment>& environments) {
  DifferingSettings differing;
  std::set<std::string> seen;
  for (const auto& [key, value] : environments | std::views::join) {
    if (!seen.insert(key).second) continue;
    std::vector<std::optional<std::string>> values;
    values.reserve(environments.size());
    for (const auto& other : environments) values.push_back(value_in(other, key));
    if (std::ranges::count(values, values.front()) < std::ssize(values))
      differing.emplace_back(key, values);
  }
  return differing;
}

Report diff_reports(const Strings& paths) { return ReportDiff(paths).report(); }

}  // namespace shardiff
