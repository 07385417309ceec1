#include "shardiff/study/diff.hpp"

#include <algorithm>
#include <numeric>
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
};

struct CaseResults {
  std::string name;
  std::map<std::size_t, CaseResult> by_source;
};

// The settings that say what was computed, not where or how it was judged. Defaults are left
// out, so that a report from before an option existed still lines up.
std::string case_key(const Json& report) {
  // In the order of their keys, since that of the options may change.
  Json config = nlohmann::json(report.at("config"));
  // Where a sweep varies one of these, it does tell cases apart.
  const Json point = report.value("point", Json::object());
  for (const char* key : {"backend", "device", "label", "timeout", "remedies", "collective",
                          "fail-on", "algo", "unsharded.algo", "sharded.algo", "inputs"}) {
    if (!point.contains(key)) config.erase(key);
  }
  if (report.at("command") == "run") {
    const Operator& op = find_operator(config.value("op", ""));
    for (const auto& item : report.at("config").items()) {
      const AnyOption* option = find_option(all_options(), item.key());
      if (option && !is_read(*option, op) && !point.contains(item.key())) config.erase(item.key());
    }
  }
  if (point.contains("case")) config["label"] = point["case"];
  const bool settings = report.at("command") == "run" || report.at("command") == "algos";
  return plain_text(report["command"]) + ' ' + config.value("op", "") + ' ' +
         (settings && !config.contains("name") ? shell_command(flags_of(all_options(), config))
                                               : json_text(config));
}

// Where a sweep's case lies on the axes that its `problem` does not show.
std::string further_axes(const Json& report) {
  Strings shown{"op", "model", "dtype"};
  for (const auto& op : operators()) {
    for (const AnyOption* size : op.kernel ? op.kernel->sizes : Options{})
      shown.emplace_back(size->key);
  }
  const Json point = report.value("point", Json::object());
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
      : environments_(paths.size(), Json::object()), signatures_(paths.size()) {
    std::set<std::string> taken;
    for (std::size_t source = 0; source < paths.size(); ++source) {
      const std::string name = public_path(paths[source]);
      names_.push_back(taken.insert(name).second ? name : fmt::format("{} ({})", name, source + 1));
      for_each_report(paths[source], [&](const Json& report) { add(source, report); });
      environment_texts_.push_back(json_text(environments_[source]));
    }
  }

  Json report() {
    Json changes = Json::array();
    Index compared = 0;
    Index bits = 0;
    Index verdicts = 0;
    for (const auto& results : cases_) {
      if (results.by_source.size() < 2) continue;
      ++compared;
      const Json change = compare_case(results);
      bits += change["groups"].size() > 1 ? 1 : 0;
      verdicts += change["verdict_changed"] == true ? 1 : 0;
      if (change["groups"].size() > 1 || change["verdict_changed"] == true)
        changes.push_back(change);
    }
    if (compared == 0)
      throw InputError(
          "these reports have no case in common: diff lines up cases whose settings are equal, "
          "apart from the backend");
    std::vector<std::size_t> all(names_.size());
    std::iota(all.begin(), all.end(), 0);
    Json report = new_report("diff", Json::object(), {});
    report.update({{"verdict", changes.empty() ? "same" : "changed"},
                   {"sources", names_},
                   {"compared", compared},
                   {"bits_changed", bits},
                   {"verdicts_changed", verdicts},
                   {"changes", changes},
                   {"agree", named(grouped(all, [&](std::size_t s) { return signatures_[s]; }))},
                   {"environments", differing_settings(environments_)},
                   {"outliers", outliers_}});
    const auto partial = std::ranges::count_if(cases_, [&](const CaseResults& results) {
      return results.by_source.size() < names_.size();
    });
    if (partial > 0)
      add_notes(report, {fmt::format("Missing from at least one source, or not run there: {}.",
                                     counted(partial, "case"))});
    return report;
  }

 private:
  void add(std::size_t source, const Json& report) {
    if (report.contains("message")) return;
    auto hashes = result_hashes(report);
    if (hashes.empty()) {
      throw InputError("{} is a {} report with no results in it. For a sweep, give its folder",
                       names_[source], plain_text(report.at("command")));
    }
    environments_[source].update(report.at("environment"));
    const std::string key = case_key(report);
    const auto [entry, is_new] = numbers_.try_emplace(key, cases_.size());
    if (is_new) cases_.push_back({report.value("problem", key) + further_axes(report), {}});
    cases_[entry->second].by_source[source] = {report.at("verdict"), std::move(hashes)};
  }

  [[nodiscard]] Json named(const std::vector<std::vector<std::size_t>>& groups) const {
    Json list = Json::array();
    for (const auto& group : groups) {
      Json& members = list.emplace_back();
      for (const std::size_t source : group) members.push_back(names_[source]);
    }
    return list;
  }

  // Machines with equal environments must agree. One that parts from a majority of them is suspect.
  void find_outliers(const std::vector<std::size_t>& sources, const CaseResults& results) {
    for (const auto& twins :
         grouped(sources, [&](std::size_t s) { return environment_texts_[s]; })) {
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

  Json compare_case(const CaseResults& results) {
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
    return {{"case", results.name},
            {"tensors", tensors},
            {"groups", named(groups)},
            {"verdicts", verdicts},
            {"verdict_changed", std::set(verdicts.begin(), verdicts.end()).size() > 1}};
  }

  Strings names_;
  std::vector<Json> environments_;
  Strings environment_texts_;
  Strings signatures_;  // of which camp a source was in, over the cases that all of them have
  std::map<std::string, std::size_t> numbers_;
  std::vector<CaseResults> cases_;
  std::set<std::string> outliers_;
};

}  // namespace

std::vector<ResultHashes> result_hashes(const Json& report) {
  std::vector<ResultHashes> hashes;
  for (const auto& tensor : report.value("tensors", Json::array())) {
    if (tensor.contains("hash") && tensor.value("role", "result") == "result")
      hashes.push_back(
          {tensor.at("name"), tensor["hash"].at("unsharded"), tensor["hash"].at("sharded")});
  }
  for (const auto& gemm : report.value("gemms", Json::array())) {
    for (const auto& group : gemm.value("classes", Json::array())) {
      if (std::ranges::count(group.at("algorithms"), gemm.at("chosen")) == 0) continue;
      hashes.push_back({fmt::format("{} {}", plain_text(gemm.at("side")),
                                    gemm_key(parse_word<Pass>(plain_text(gemm.at("pass"))),
                                             gemm.at("m"), gemm.at("n"), gemm.at("k"))),
                        group.at("hash"), group.at("hash")});
    }
  }
  return hashes;
}

Json differing_settings(const std::vector<Json>& environments) {
  Json differing = Json::object();
  std::set<std::string> seen;
  for (const auto& environment : environments) {
    for (const auto& item : environment.items()) {
      if (!seen.insert(item.key()).second) continue;
      Json values = Json::array();
      for (const auto& other : environments) values.push_back(other.value(item.key(), Json()));
      if (std::ranges::count(values, item.value()) < std::ssize(values))
        differing[item.key()] = values;
    }
  }
  return differing;
}

Json diff_reports(const Strings& paths) { return ReportDiff(paths).report(); }

}  // namespace shardiff
