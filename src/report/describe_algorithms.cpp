// The reports of algos.
#include <fmt/format.h>

#include <algorithm>

#include "describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

bool lists(const ClassEntry& group, const std::string& name) {
  return std::ranges::count(group.algorithms, name) > 0;
}

std::string gemm_label(const GemmEntry& gemm) {
  return fmt::format("{}{}{}, {}", gemm.layer, gemm.layer.empty() ? "" : " ", gemm.pass, gemm.side);
}

// An algorithm that is wrong or that fails.
struct Misbehaviour {
  Statement statement;
  bool by_default;
};

// Those of the defaults first.
std::vector<Misbehaviour> misbehaviours_in(const AlgorithmsBody& body) {
  std::vector<Misbehaviour> found;
  for (const auto& gemm : body.gemms) {
    const auto add = [&](const char* label, const std::string& who, const std::string& what,
                         bool by_default) {
      found.push_back(
          {{label, fmt::format("{} ({}), {}: {}.", gemm_label(gemm), gemm_shape(gemm), who, what)},
           by_default});
    };
    for (const auto& [algorithm, reason] : gemm.failed) {
      add("Fails", algorithm.value_or("the search"), reason,
          !algorithm || algorithm == gemm.chosen);
    }
    for (const auto& group : gemm.classes) {
      if (group.problems.empty()) continue;
      add("Wrong", listed(group.algorithms, 1), joined(group.problems, "; "),
          lists(group, gemm.chosen));
    }
  }
  std::ranges::stable_partition(found, &Misbehaviour::by_default);
  return found;
}

void add_misbehaviours(const AlgorithmsBody& body, Document& document) {
  constexpr std::size_t kShown = 4;
  const auto found = misbehaviours_in(body);
  if (found.empty()) return;
  document.summary = found.front().by_default
                         ? "A GEMM is wrong, or fails, as it runs by default."
                         : "Some algorithms are wrong, or fail. None of them runs by default.";
  for (std::size_t i = 0; i < std::min(found.size(), kShown); ++i)
    document.statements.push_back(found[i].statement);
  if (found.size() > kShown) {
    document.statements.push_back(
        {document.statements.back().label,
         fmt::format("The JSON report has {} more.", found.size() - kShown)});
  }
}

// Which passes differ, and why.
std::string bits_summary(const std::vector<AnswerEntry>& answers) {
  Strings reasons;
  Strings same;
  Strings other_class;
  for (const auto& answer : answers) {
    const std::string& pass = answer.pass;
    if (answer.split_sum) {
      reasons.push_back(fmt::format("in {}, where the ranks split the sum", pass));
    } else {
      (answer.same_class ? same : other_class).push_back(pass);
    }
  }
  if (!other_class.empty()) {
    reasons.insert(reasons.begin(),
                   fmt::format("in {}, where the shard's GEMM adds in another order",
                               joined(other_class, " and ")));
  }
  if (reasons.empty()) return "The full and shard shapes give the same bits.";
  return fmt::format(
      "The bits differ {}.{}", joined(reasons, ", and "),
      same.empty() ? "" : fmt::format(" They are the same in {}.", joined(same, " and ")));
}

std::string changes_summary(Outcome verdict, const std::vector<LogChange>& changed) {
  if (verdict == Outcome::inconclusive)
    return "No GEMM has the same shape in both logs, so nothing was compared.";
  const Index problems = std::ranges::count(changed, "problem", &LogChange::what);
  const std::string algorithms = fmt::format("{} in both logs changed algorithm.",
                                             counted(std::ssize(changed) - problems, "GEMM"));
  return problems == 0 ? algorithms
                       : fmt::format("{} changed a type or a setting, and {}",
                                     counted(problems, "GEMM"), algorithms);
}

void add_classes(const StudiedGemm& gemm, Table& summary, Table& all) {
  const std::string name = gemm_label(gemm);
  std::size_t count = 0;
  const ClassEntry* chosen = nullptr;
  for (const auto& group : gemm.classes) {
    count += group.algorithms.size();
    Strings marks;
    if (lists(group, gemm.chosen)) {
      marks.emplace_back("default");
      chosen = &group;
    }
    if (gemm.heuristic && lists(group, *gemm.heuristic)) marks.emplace_back("heuristic");
    if (group.narrow_partials) marks.emplace_back("16-bit partials");
    if (!group.schedule.empty()) marks.push_back("simulated by " + group.schedule);
    all.rows.push_back({name, group.hash.substr(0, 8), short_number(group.rms_sigmas, 2),
                        short_number(group.best_us), listed(group.algorithms, 1),
                        joined(marks, ", ")});
  }
  summary.rows.push_back({name, gemm_shape(gemm), std::to_string(count),
                          std::to_string(gemm.classes.size()),
                          chosen ? short_number(chosen->rms_sigmas, 2) : "-",
                          chosen ? short_number(chosen->best_us) : "-", gemm.chosen});
}

// With * for the numbers, where several layers differ only in those.
std::string layers_text(const Strings& layers) {
  Entries<Strings> groups;
  for (const std::string& layer : layers) {
    Strings parts = split(layer, '.');
    for (std::string& part : parts) part = to_integer(part) ? "*" : part;
    entry_for(groups, joined(parts, ".")).push_back(layer);
  }
  Strings names;
  for (const auto& [pattern, members] : groups)
    names.push_back(members.size() > 1 ? pattern : members.front());
  // The later ones leave out the module that they share with the first.
  const std::string parent =
      names.empty() ? "" : names.front().substr(0, names.front().rfind('.') + 1);
  for (std::size_t i = 1; i < names.size(); ++i)
    names[i].erase(0, names[i].starts_with(parent) ? parent.size() : 0);
  return listed(names, 3);
}

// For the GEMMs of two captures. It has a row for each, and advice where an algorithm is the
// reason.
Table describe_layers(const std::vector<AnswerEntry>& answers, Document& document) {
  Table table{"", {"layers", "pass", "whole", "shard", "bits"}};
  Index changed = 0;
  for (const AnswerEntry& answer : answers) {
    const bool changes = !answer.same_class && !answer.split_sum && answer.compared != false;
    const char* if_whole = changes ? "other class" : "not run";
    const char* other = answer.split_sum ? "the sum is split" : if_whole;
    table.rows.push_back({layers_text(answer.layers), answer.pass, answer.shapes.at(0),
                          answer.shapes.at(1), answer.same_class ? "same" : other});
    if (!changes) continue;
    ++changed;
    document.statements.push_back(
        {"Class", fmt::format("{}, {}: {}", table.rows.back().front(), answer.pass, answer.text)});
  }
  const auto splits = std::ranges::count_if(answers, &AnswerEntry::split_sum);
  if (document.summary.empty())
    document.summary = fmt::format(
        "Of {}, {} change class when sharded. In {}, the ranks split the sum, and no "
        "algorithm makes the bits equal.",
        counted(std::ssize(answers), "distinct GEMM"), changed, splits);
  return table;
}

}  // namespace

void describe(const Report& report, const AlgorithmsBody& body, Document& document) {
  document.title = problem_title(report);
  const bool has_layers = body.answers.empty() || !body.answers.front().layers.empty();
  document.summary = has_layers ? "" : bits_summary(body.answers);
  add_misbehaviours(body, document);
  Table summary{"", {"GEMM", "m x n x k", "algorithms", "classes", "sigmas", "best us", "default"}};
  Table all{
      "Classes", {"GEMM", "class", "sigmas", "best us", "fastest algorithm", "marks"}, {}, true};
  Strings cut_off;
  for (const auto& gemm : body.gemms) {
    add_classes(gemm, summary, all);
    for (const auto& what : gemm.cut_off) {
      if (std::ranges::count(cut_off, what) == 0) cut_off.push_back(what);
    }
  }
  // A screen has room for the forward pass's first classes, which include the default's.
  Table first{"", all.header};
  for (const auto& row : all.rows) {
    const auto shown = std::ranges::count(first.rows, row.front(),
                                          [](const Strings& other) { return other.front(); });
    if (row.front().starts_with("forward") && (shown < 3 || row.back().starts_with("default")))
      first.rows.push_back(row);
  }
  if (has_layers) {
    document.tables = {describe_layers(body.answers, document),
                       {"GEMMs", summary.header, summary.rows, true},
                       all};
  } else {
    document.tables = {summary, first, all};
    for (const auto& answer : body.answers)
      document.statements.push_back({answer.pass, answer.text});
  }
  if (!cut_off.empty())
    document.statements.push_back(
        {"Cut off", fmt::format("{}. --budget and --exhaustive go further.", listed(cut_off, 3))});
}

void describe(const Report& report, const LogBody& body, Document& document) {
  document.title = "cuBLASLt log  " + joined(body.logs, "  ");
  document.summary = "A log shows which algorithms ran, not whether their results were right.";
  Table gemms{
      "GEMMs", {"GEMM", "log", "calls", "algorithm", "schedule"}, {}, body.changed.has_value()};
  for (const auto& gemm : body.gemms) {
    gemms.rows.push_back({gemm.problem, gemm.side, std::to_string(gemm.calls), gemm.chosen,
                          gemm.schedule.empty() ? "-" : gemm.schedule});
  }
  Table changed{"", {"GEMM", "first log", "second log"}};
  for (const auto& change : body.changed.value_or(std::vector<LogChange>{})) {
    changed.rows.push_back(
        {change.problem, joined(change.first, "; "), joined(change.second, "; ")});
  }
  if (body.changed) document.summary = changes_summary(report.verdict, *body.changed);
  document.tables = {changed, gemms};
}

}  // namespace shardiff
