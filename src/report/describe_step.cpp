// The report on two captured training steps.
#include <fmt/ranges.h>

#include <algorithm>

#include "describe.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/trace/limits.hpp"
#include "step_words.hpp"

namespace shardiff {
namespace {

std::string fault_text(const FaultPlace& fault) {
  Strings ranks;
  for (const Index rank : fault.ranks) ranks.push_back(std::to_string(rank));
  Strings parts{fault.tensor,
                ranks.empty() ? "" : (ranks.size() > 1 ? "ranks " : "rank ") + listed(ranks, 6),
                fault.rows, fault.columns};
  std::erase(parts, "");
  std::string text = fmt::format(
      "{}{}, {}: {}.", fault.module, fault.class_name.empty() ? "" : " (" + fault.class_name + ')',
      fault.pass == StepPass::start ? "at the start"
                                    : fmt::format("{}, step {}", word_for(fault.pass), fault.step),
      joined(parts, ", "));
  if (fault.difference && !fault.factor)
    text += fmt::format(" Off by {}.", relative_size(*fault.difference));
  return fault.observation.empty() ? text : text + ' ' + fault.observation;
}

std::string frame_text(const SourceEntry& frame) {
  const std::string place = fmt::format("{}:{}", frame.file, frame.line);
  return frame.function == "<module>" ? place : place + " in " + frame.function;
}

std::string line_text(const LineEntry& line, const std::vector<SourceEntry>& source) {
  using enum FaultSource::Kind;
  const SourceEntry& first = source.front();
  const std::string name = operator_text(line.operator_name);
  std::string text = frame_text(first);
  if (line.kind == differs) text += fmt::format(": {}.", name);
  if (line.kind == region)
    text +=
        fmt::format(": {}, or the code around it, which the reference computes otherwise.", name);
  if (line.kind == last) text += fmt::format(": {}, or code that feeds it.", name);
  if (line.kind == first_use)
    text += fmt::format(": {} uses it as it is.", name.empty() ? "the optimizer" : name);
  if (line.kind == loss) text += " gives the loss its scale.";
  if (line.kind == update) text += " updates the parameters.";
  if (line.kind == use) text += '.';
  if (line.kind == compiled) text += " calls the compiled code.";
  if (line.kind == call) text += " calls the module that has this tensor.";
  const auto other =
      std::ranges::find_if(source, [&](const auto& each) { return each.side != first.side; });
  if (other != source.end() && frame_text(*other) != frame_text(first))
    text += fmt::format(" The {} side's is at {}.", other->side, frame_text(*other));
  // A helper's line says little without the one that used it.
  if (source.size() > 1 && source[1].side == first.side && !first.function.ends_with("forward") &&
      first.function != "main")
    text += fmt::format(" From {}.", frame_text(source[1]));
  return text;
}

Table source_table(const std::vector<SourceEntry>& source) {
  Table table{"Source", {"side", "file", "line", "function"}, {}, true};
  for (const auto& [side, file, line, function] : source)
    table.rows.push_back({side, file, std::to_string(line), function});
  return table;
}

std::string step_summary(const Report& report, const StepEntry& step) {
  const bool is_weak =
      report.as<JudgedBody>()->coverage.value_or(CoverageEntry{}).sensitivity > kWantedSensitivity;
  if (report.verdict == Outcome::identical)
    return "Every end result has the same bits on both sides.";
  if (report.verdict == Outcome::rounding) {
    return step.twins && !is_weak
               ? "The two runs compute the same function, and differ only by rounding."
               : "The two runs agree as far as rounding lets them be compared.";
  }
  const bool ends_agree =
      !is_weak && std::ranges::all_of(step.results, is_pass, &EndResult::verdict);
  if (report.verdict == Outcome::precision_loss && step.twins && ends_agree &&
      report.missing.empty())
    return "The two runs compute the same function, but one loses more precision than its dtypes "
           "suggest.";
  if (report.as<JudgedBody>()->one_side == true && step.fault)
    return "This run is wrong by itself, whatever the reference computes.";
  if (std::ranges::count(report.causes, word_for(Cause::miscompiled), &CauseEntry::name) > 0 &&
      step.fault)
    return "The compiled code does not compute what its source does.";
  const bool ends_differ =
      std::ranges::count(step.results, Verdict::defect, &EndResult::verdict) > 0;
  return report.verdict == Outcome::defect && ends_differ
             ? "The two runs compute different functions."
             : "";
}

// Tensors are compared after their terms are added and a common factor is taken out, so the one
// that has a fault can show no difference.
std::string why_it_agrees(const Report& report, const FaultPlace& fault) {
  if (std::ranges::count(report.causes, word_for(Cause::missing_reduction), &CauseEntry::name) > 0)
    return "once the ranks' values are added up";
  return fault.factor ? "apart from a factor" : "in the tokens that both sides have";
}

// The tensor that the text names, between its neighbours in the order of execution.
std::optional<Table> neighbours_table(const Report& report, const StepEntry& step,
                                      const std::string& named) {
  const auto found = std::ranges::find(step.depth, named, &DepthPoint::tensor);
  if (found == step.depth.end()) return std::nullopt;
  Table table{"", {"tensor", "real values differ by", "twins differ by"}};
  if (!step.twins) table.header.pop_back();
  const bool needs_remark =
      step.fault && step.twins && found->twins <= kTwinLimit &&
      std::ranges::count(step.results, Verdict::defect, &EndResult::verdict) > 0;
  if (needs_remark) table.header.emplace_back();
  for (auto point = found - std::min<Index>(found - step.depth.begin(), 2);
       point != step.depth.end() && point <= found + 1; ++point) {
    table.rows.push_back({(point == found ? "> " : "  ") + point->tensor,
                          short_number(point->real, 2), short_number(point->twins, 2)});
    if (needs_remark && point == found)
      table.rows.back().push_back(why_it_agrees(report, *step.fault));
    table.rows.back().resize(table.header.size());
  }
  return table;
}

// The end result that the text names, and the first of the others that are wrong.
std::optional<Table> wrong_results_table(const Table& all, const std::string& named) {
  constexpr std::size_t kShownResults = 4;
  std::vector<Strings> wrong;
  std::ranges::copy_if(all.rows, std::back_inserter(wrong),
                       [](const Strings& row) { return tone_of(row.back()) == Tone::bad; });
  std::ranges::stable_partition(wrong, [&](const Strings& row) {
    return named == row[0] + (row[1] == "gradient" ? ".grad" : "");
  });
  if (wrong.empty()) return std::nullopt;
  Table table{"", all.header, wrong};
  if (wrong.size() > kShownResults + 1) {
    table.rows.resize(kShownResults);
    table.rows.push_back({fmt::format("({} more are wrong)", wrong.size() - kShownResults)});
  }
  return table;
}

std::string accuracy_text(const RoundingAccount& account) {
  const std::string verdict =
      account.more_accurate
          ? fmt::format("The {} side is the more accurate", *account.more_accurate)
          : "Neither side is the more accurate";
  return fmt::format("{}: typical {} are {} from their fp64 twins unsharded, and {} sharded.",
                     verdict, account.measured_on, relative_size(account.errors[0]),
                     relative_size(account.errors[1]));
}

}  // namespace

void describe_rounding(const RoundingAccount& account, Document& document) {
  Strings sources;
  for (const auto& [module, pass, share] : account.sources)
    sources.push_back(fmt::format("{} {} ({:.0f}%)",
                                  module == "*" ? "the numbered modules" : module, word_for(pass),
                                  100 * share));
  if (!sources.empty())
    document.statements.push_back(
        {"Error", fmt::format("Most rounding error comes from {}.", joined(sources, ", "))});
  document.statements.push_back({"Error", accuracy_text(account)});
  for (const auto& [what, comment] : {std::pair{"loss", "the loss"},
                                      {"outputs", "the outputs"},
                                      {"gradients", "each gradient"}}) {
    if (!account.tolerances.contains(what)) continue;
    document.statements.push_back(
        {"Tolerance",
         fmt::format("assert (actual - expected).norm() <= {} * expected.norm()  # {}",
                     short_number(account.tolerances.at(what), 2), comment),
         true});
  }
  if (account.tolerances.contains("gradients") && !account.all_noise.empty())
    document.statements.push_back(
        {"Tolerance", fmt::format("Leave out {}, where the gradient is largely rounding.",
                                  listed(account.all_noise, 2))});
  if (!account.tolerances.contains(account.measured_on))
    document.statements.push_back(
        {"Tolerance",
         fmt::format(
             "Rounding error in the {} is so large that no tolerance could also catch a fault. Use "
             "shardiff.assert_same, or test in fp32.",
             account.measured_on)});
}

void describe_plain_runs(const StepEntry& step, Document& document) {
  for (const auto& [side, tensors, sensitivity] : step.plain_runs) {
    document.statements.push_back(
        {"Compiled",
         fmt::format("A plain run of the {} side, with its compiled code, agrees with the twins in "
                     "{}. {}{}",
                     side, counted(tensors, "tensor"),
                     sensitivity < 1
                         ? fmt::format("That code is tested only to rounding: a difference of {} "
                                       "would have been found.",
                                       relative_size(sensitivity))
                         : "In some of those, rounding would hide a difference of any size.",
                     sensitivity > kWantedSensitivity ? " Run in fp32 for a finer test." : "")});
  }
}

void describe_step(const Report& report, const StepEntry& step, Document& document) {
  if (const std::string summary = step_summary(report, step); !summary.empty())
    document.summary = summary;
  if (step.fault) document.statements.push_back({"First", fault_text(*step.fault)});
  const auto& source = report.as<JudgedBody>()->source;
  if (step.fault && step.fault->line && source && !source->empty()) {
    document.statements.push_back({kLineLabel, line_text(*step.fault->line, *source)});
    document.tables.push_back(source_table(*source));
  }
  if (!step.fault && source && !source->empty())
    document.statements.push_back(
        {kLineLabel, frame_text(source->front()) + " is where the two runs first part."});
  const auto is_named = [](const CauseEntry& cause) { return is_bad(cause.verdict); };
  if (step.fault && (step.fault->observation.empty() || step.fault->line) &&
      std::ranges::none_of(report.causes, is_named))
    document.statements.push_back(
        {"Why", fmt::format("No known cause fits{}. Start from {}.",
                            step.fault->factor ? "" : ", and no single factor",
                            step.fault->line
                                ? "that line, and what it is given"
                                : "the code that computes this tensor, with its collectives")});
  Table results{
      "End results", {"name", "kind", "step", "differs by", "limit", "verdict"}, {}, true};
  for (const auto& result : step.results) {
    // Starting weights that are equal are left out, since nearly all are.
    if (result.verdict == Verdict::identical &&
        (result.kind == ResultKind::parameter || result.kind == ResultKind::buffer))
      continue;
    results.rows.push_back({result.name, word_for(result.kind), std::to_string(result.step),
                            short_number(result.difference, 2), short_number(result.limit, 2),
                            word_for(result.verdict)});
  }
  std::string named = step.fault ? step.fault->tensor : "";
  if (step.rounding && step.rounding->first_different) {
    named = *step.rounding->first_different;
    document.statements.push_back({"First", fmt::format("The bits first differ at {}.", named)});
  }
  if (const auto& gemms = report.as<JudgedBody>()->gemms; !step.algos_command.empty()) {
    Strings sides;
    for (const GemmEntry& gemm : gemms)
      sides.push_back(
          fmt::format("{} {}{}", gemm_shape(gemm), gemm.side,
                      gemm.chosen.empty() ? "" : ", where cuBLASLt ran " + gemm.chosen));
    document.statements.push_back(
        {"GEMM",
         fmt::format("It is {}. To try the algorithms for every layer:", joined(sides, ", and "))});
    document.statements.push_back({"GEMM", step.algos_command, true});
  }
  auto shown = neighbours_table(report, step, named);
  if (!shown && step.fault) shown = wrong_results_table(results, named);
  // CSV has the first table, or the second if that is the whole of it.
  const bool is_abridged = shown && shown->header == results.header;
  document.tables.insert(document.tables.begin(), std::move(results));
  if (shown) document.tables.insert(document.tables.begin() + (is_abridged ? 0 : 1), *shown);
}

}  // namespace shardiff
