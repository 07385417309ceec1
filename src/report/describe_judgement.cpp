// The reports of run and check.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

std::string sigma_text(const std::optional<ErrorEntry>& error) {
  if (!error) return "-";
  const auto text = [](double rms) {
    return rms < 100 ? fmt::format("{:.1f}", rms) : fmt::format("{:.3g}", rms);
  };
  return text(error->rms_sigmas) +
         (error->strict ? fmt::format(" (strict {})", text(error->strict->rms_sigmas)) : "");
}

template <class Entry>
std::vector<Outcome> verdicts_of(const std::vector<Entry>& entries) {
  std::vector<Outcome> verdicts(entries.size());
  std::ranges::transform(entries, verdicts.begin(), &Entry::verdict);
  return verdicts;
}

// Each side that was judged, by its name.
std::vector<std::pair<std::string, const ErrorEntry*>> errors_of(const JudgedEntry& tensor) {
  std::vector<std::pair<std::string, const ErrorEntry*>> errors;
  if (tensor.error.unsharded) errors.emplace_back("unsharded", &*tensor.error.unsharded);
  if (tensor.error.sharded) errors.emplace_back("sharded", &*tensor.error.sharded);
  return errors;
}

void add_tensor_table(const JudgedBody& body, Document& document) {
  Table table{
      "All tensors",
      {"tensor", "bits differ", "max abs", "assert_close", "error, unsharded / sharded", "verdict"},
      {},
      true};
  for (const auto& tensor : body.tensors) {
    Strings row = difference_cells(tensor);
    const SideErrors& error = tensor.error;
    row.push_back(
        tensor.role == "operand"
            ? "operand"
            : fmt::format("{} / {} sigma", sigma_text(error.unsharded), sigma_text(error.sharded)));
    row.push_back(tensor.inherited ? "inherited" : word_for(tensor.verdict));
    table.rows.push_back(std::move(row));
  }
  if (!body.layers) return add_screenful(document, table, verdicts_of(body.tensors));
  Table layers{
      "All layers", {"layer", "kind", "inputs differ", "outputs differ", "verdict"}, {}, true};
  const auto size = [](double value) -> std::string {
    if (std::isnan(value)) return "-";  // the layer was judged rank by rank
    return value == 0 ? "0" : fmt::format("{:.1e}", value);
  };
  for (const auto& layer : *body.layers) {
    layers.rows.push_back(
        {layer.name, layer.kind, size(layer.input_difference), size(layer.output_difference),
         layer.inherited && !is_bad(layer.verdict) ? "inherited" : word_for(layer.verdict)});
  }
  Strings named{body.first_faulty.value_or(""), body.first_different.value_or("")};
  if (body.jump) named.insert(named.end(), {body.jump->before, body.jump->after.value_or("")});
  if (!body.step) {
    add_screenful(document, layers, verdicts_of(*body.layers), named);
  } else {
    Table shown{"", layers.header};
    for (const auto& row : layers.rows) {
      if (!body.step->fault && !body.step->rounding && std::ranges::count(named, row.front()) > 0)
        shown.rows.push_back(row);
    }
    document.tables.insert(document.tables.end(), {std::move(shown), std::move(layers)});
  }
  document.tables.push_back(std::move(table));
}

// The tensors that have a fault's cause, each with its side.
std::set<std::pair<std::string, std::string>> tensors_with_causes(const Report& report) {
  std::set<std::pair<std::string, std::string>> tensors;
  for (const auto& cause : report.causes) {
    for (const char* side : {"unsharded", "sharded"}) {
      if (!is_bad(cause.verdict) || (cause.side != side && cause.side != "both")) continue;
      for (const auto& name : cause.tensors) tensors.emplace(name, side);
    }
  }
  return tensors;
}

void add_locations(const Report& report, const JudgedBody& body, Document& document) {
  const auto explained = tensors_with_causes(report);
  std::size_t shown = 0;
  for (const auto& tensor : body.tensors) {
    for (const auto& [side, error] : errors_of(tensor)) {
      const auto& location = error->location;
      const bool has_cause = explained.contains({tensor.name, side});
      if (!is_bad(tensor.verdict) || !location || shown >= (has_cause ? 1U : 3U)) continue;
      ++shown;
      document.statements.push_back(
          {"Where",
           fmt::format("{} ({}), {}.{}{}", tensor.name, side, location->text,
                       error->proven ? " Proven: beyond the worst-case rounding error." : "",
                       has_cause || location->observed ? "" : " No known cause fits.")});
    }
  }
}

// Where a jump lies, and what to suspect there.
std::pair<std::string, std::string_view> jump_site(const JumpEntry& jump) {
  const auto& after = jump.after;
  const std::string& before = jump.before;
  const std::string pass = word_for(jump.pass);
  if (jump.pass == Phase::update)
    return {"After the backward pass",
            "Look at hooks and reductions on the parameters' gradients."};
  if (after == jump.before)
    return {"As the backward pass enters " + before,
            "Check that both runs had the same loss, and the same scale on it."};
  if (!after)
    return {fmt::format("Between the model's input and {}, in the {} pass", before, pass),
            "Check that both runs had the same batch and embeddings."};
  return {fmt::format("Between {} and {}, in the {} pass", *after, before, pass),
          "The fault is in code that was not captured, such as attention or an activation."};
}

std::string jump_text(const JumpEntry& jump) {
  const std::string change =
      jump.factor ? fmt::format("{} is {} times the unsharded one", jump.tensor,
                                short_number(jump.factor, 4))
                  : fmt::format("the difference jumps from {} to {}", short_number(jump.from, 2),
                                short_number(jump.to, 2));
  const auto [place, advice] = jump_site(jump);
  return fmt::format("{}, {}. {}", place, change, advice);
}

void add_layer_statements(const JudgedBody& body, Document& document) {
  if (body.first_different)
    document.statements.push_back(
        {"First", fmt::format("The bits first differ at {}.", *body.first_different)});
  if (body.jump) document.statements.push_back({"Where", jump_text(*body.jump)});
  if (const auto& layer = body.first_faulty) {
    document.statements.push_back(
        body.jump ? Statement{"Later", fmt::format("{} has a fault of its own.", *layer)}
                  : Statement{"First", fmt::format("The first faulty layer is {}.", *layer)});
  }
}

// Empty if nothing would have been found.
std::string power_text(const JudgedEntry& tensor) {
  double whole = 0;
  double in_row = 0;
  for (const auto& [side, error] : errors_of(tensor)) {
    whole = std::max(whole, error->detects);
    in_row = std::max(in_row, error->detects_in.value_or(PowerEntry{.row = HUGE_VAL}).row);
  }
  if (!(whole > 0 && whole < 1)) return "";
  return fmt::format(
      "A scale error of {} in {} would have been found{}.", percent(whole), tensor.name,
      in_row > whole && in_row < 1 ? fmt::format(", or of {} in one row", percent(in_row)) : "");
}

void add_coverage(const CoverageEntry& coverage, Document& document) {
  Strings parts;
  for (const auto& [kind, count] : {std::pair{"modules", coverage.modules},
                                    {"parameters", coverage.parameters},
                                    {"gradients", coverage.gradients},
                                    {"updates", coverage.updates}}) {
    if (count.total != 0)
      parts.push_back(fmt::format("{} of {} {}", count.compared, count.total, kind));
  }
  const double least = coverage.sensitivity;
  std::string text = parts.empty() ? "Nothing." : joined(parts, ", ") + '.';
  if (tone_of(document.verdict) == Tone::good)
    text += least < 1 ? fmt::format(" A difference of {} in one of those would have been found.",
                                    relative_size(least))
                      : " In some of those, noise would hide a difference of any size.";
  document.statements.push_back({"Seen", text});
}

void add_advice(const JudgedBody& body, Document& document) {
  Table all{"Suggested tolerances", {"tensor", "rtol", "atol", "still catches"}, {}, true};
  std::vector<Statement> lines;
  std::string power;
  for (const auto& tensor : body.tensors) {
    if (power.empty() && tensor.verdict != Outcome::identical) power = power_text(tensor);
    const auto& advice = tensor.suggested;
    if (!advice || tensor.verdict == Outcome::identical) continue;
    const Strings& row =
        all.rows.emplace_back(Strings{tensor.name, short_number(advice->rtol),
                                      short_number(advice->atol), relative_size(advice->catches)});
    // Of a model's many tensors, a test compares the last output.
    const bool by_layer = body.layers.has_value();
    const bool is_output = row[0].ends_with("output") && !row[0].ends_with("grad_output");
    if (by_layer && is_output) lines.clear();
    if (by_layer ? lines.empty() : lines.size() < 3)
      lines.push_back(
          {"Tolerance",
           fmt::format(
               "assert_close(actual, expected, rtol={}, atol={})  # {}: still catches a {} error",
               row[1], row[2], row[0], row[3]),
           true});
  }
  document.statements.insert(document.statements.end(), lines.begin(), lines.end());
  document.tables.push_back(std::move(all));
  for (const auto& remedy : body.remedies.value_or(std::vector<RemedyEntry>{})) {
    document.statements.push_back(
        {"Same bits", fmt::format("{} was run, and made {} equal.", remedy.flags,
                                  remedy.all ? "every tensor" : listed(remedy.equal, 4))});
  }
  if (!power.empty() && !body.step) document.statements.push_back({"Power", power});
}

void add_trials(const TrialsEntry& trials, Document& document) {
  const auto& interval = trials.interval;
  std::string text = fmt::format(
      "The tolerance fails by rounding alone on {} of {} seeds: {} (95% interval {} to {}).",
      trials.failed_by_rounding, trials.count, percent(trials.rate), percent(interval.at(0)),
      percent(interval.at(1)));
  if (trials.failing_seed) text += fmt::format(" One is --seed {}.", *trials.failing_seed);
  if (trials.faulty != 0)
    text += fmt::format(" {} show a fault; this report is of --seed {}.", trials.faulty,
                        trials.reported_seed);
  document.statements.push_back({"Trials", text});
}

std::string verdict_summary(Outcome verdict, const JudgedBody& body) {
  if (body.shared_inaccuracies > 0 && tone_of(verdict) == Tone::good)
    return "The sides agree up to rounding. In some results, both are off in the same way.";
  if (verdict == Outcome::identical)
    return body.one_side.value_or(false)
               ? "With one side there is nothing to differ from, and its results are as accurate "
                 "as their arithmetic allows."
               : "Both sides give the same bits, and both are right.";
  if (verdict == Outcome::rounding)
    return "The results differ, and both are as accurate as their arithmetic allows.";
  if (verdict == Outcome::precision_loss)
    return "The formula is right, but its arithmetic is narrower than the dtypes suggest.";
  return verdict == Outcome::overflow
             ? "An intermediate or a result left its dtype's range."
             : "This is not the same computation. No tolerance should cover it.";
}

}  // namespace

void describe(const Report& report, const JudgedBody& body, Document& document) {
  document.title = problem_title(report);
  document.summary = verdict_summary(report.verdict, body);
  add_tensor_table(body, document);
  if (body.step) describe_step(report, *body.step, document);
  const bool has_place = body.step && body.step->fault;
  const auto* account = body.step && body.step->rounding ? &*body.step->rounding : nullptr;
  if (!has_place && (account == nullptr || !account->first_different))
    add_layer_statements(body, document);
  add_causes(report, document);
  if (!has_place) add_locations(report, body, document);
  if (body.step) describe_implementations(*body.step, document);
  // For an engine, the gap says the same in the figures that its users have.
  const bool has_gap = body.step && body.step->tokens && body.step->log_probabilities;
  if (account != nullptr && !has_gap) describe_rounding(*account, document);
  if (tone_of(document.verdict) == Tone::good) add_advice(body, document);
  if (body.coverage) add_coverage(*body.coverage, document);
  if (body.step) describe_plain_runs(*body.step, document);
  if (body.trials) add_trials(*body.trials, document);
  if (body.shrunk) document.statements.push_back({"Smallest", body.shrunk->command, true});
  Table gemms{"GEMMs", {"layer", "pass", "side", "m x n x k", "algorithm"}, {}, true};
  for (const auto& gemm : body.gemms) {
    gemms.rows.push_back({gemm.layer.empty() ? "-" : gemm.layer, gemm.pass, gemm.side,
                          gemm_shape(gemm), gemm.chosen});
  }
  document.tables.push_back(std::move(gemms));
}

void describe(const Report& report, const NormsBody& body, Document& document) {
  const NormsEntry& norms = body.norms;
  document.title = problem_title(report);
  document.summary = tone_of(document.verdict) == Tone::good
                         ? "Rounding can explain the gap between these norms."
                         : "Rounding cannot explain the gap between these norms.";
  if (report.verdict == Outcome::identical) document.summary = "The two norms are equal.";
  document.statements.push_back(
      {"Ratio", fmt::format("{}, where rounding explains 1 +- {}.", short_number(norms.ratio, 7),
                            short_number(norms.rounding_limit, 2))});
  for (const auto& candidate : norms.candidates) {
    document.statements.push_back(
        {"Fits", fmt::format("{}: {}.", candidate.name, candidate.evidence)});
  }
}

}  // namespace shardiff
