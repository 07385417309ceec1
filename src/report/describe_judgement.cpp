// The reports of run and check.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "shardiff/report/describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

std::string sigma_text(const Json& error) {
  if (error.is_null()) return "-";
  const auto text = [](const Json& figures) {
    const double rms = number_from(figures.at("rms_sigmas"));
    return rms < 100 ? fmt::format("{:.1f}", rms) : fmt::format("{:.3g}", rms);
  };
  return text(error) +
         (error.contains("strict") ? fmt::format(" (strict {})", text(error["strict"])) : "");
}

void add_tensor_table(const Json& report, Document& document) {
  Table table{
      "All tensors",
      {"tensor", "bits differ", "max abs", "assert_close", "error, unsharded / sharded", "verdict"},
      {},
      true};
  for (const auto& tensor : report.at("tensors")) {
    Strings row = difference_cells(tensor);
    const Json& error = tensor.at("error");
    row.push_back(tensor.at("role") == "operand"
                      ? "operand"
                      : fmt::format("{} / {} sigma", sigma_text(error.at("unsharded")),
                                    sigma_text(error.at("sharded"))));
    row.push_back(tensor.value("inherited", false) ? "inherited" : tensor.at("verdict"));
    table.rows.push_back(std::move(row));
  }
  if (!report.contains("layers")) return add_screenful(document, table, report.at("tensors"));
  Table layers{
      "All layers", {"layer", "kind", "inputs differ", "outputs differ", "verdict"}, {}, true};
  const auto size = [](const Json& value) {
    return number_from(value) == 0 ? "0" : fmt::format("{:.1e}", number_from(value));
  };
  for (const auto& layer : report.at("layers")) {
    layers.rows.push_back(
        {layer.at("name"), layer.at("kind"), size(layer.at("input_difference")),
         size(layer.at("output_difference")),
         layer.at("inherited") == true && !is_bad(layer) ? "inherited" : layer.at("verdict")});
  }
  add_screenful(document, layers, report.at("layers"));
  document.tables.push_back(std::move(table));
}

// The tensors that have a fault's cause, each with its side.
std::set<std::pair<std::string, std::string>> tensors_with_causes(const Json& report) {
  std::set<std::pair<std::string, std::string>> tensors;
  for (const auto& cause : report.at("causes")) {
    for (const char* side : {"unsharded", "sharded"}) {
      if (!is_bad(cause) || (cause.at("side") != side && cause.at("side") != "both")) continue;
      for (const auto& name : strings_of(cause.at("tensors"))) tensors.emplace(name, side);
    }
  }
  return tensors;
}

void add_locations(const Json& report, Document& document) {
  const auto explained = tensors_with_causes(report);
  std::size_t shown = 0;
  for (const auto& tensor : report.at("tensors")) {
    for (const auto& [side, error] : tensor.at("error").items()) {
      const bool has_cause = explained.contains({tensor.at("name"), side});
      if (!is_bad(tensor) || !error.contains("location") || shown >= (has_cause ? 1U : 3U))
        continue;
      ++shown;
      document.statements.push_back(
          {"Where",
           fmt::format(
               "{} ({}), {}.{}{}", plain_text(tensor.at("name")), side,
               plain_text(error.at("location").at("text")),
               error.at("proven") == true ? " Proven: beyond the worst-case rounding error." : "",
               has_cause || error.at("location").value("observed", false)
                   ? ""
                   : " No known cause fits.")});
    }
  }
}

// Where a jump lies, and what to suspect there.
std::pair<std::string, std::string_view> jump_site(const Json& jump) {
  const Json& after = jump.at("after");
  const std::string before = plain_text(jump.at("before"));
  const std::string pass = plain_text(jump.at("pass"));
  if (pass == "update")
    return {"After the backward pass",
            "Look at hooks and reductions on the parameters' gradients."};
  if (after == jump.at("before"))
    return {"As the backward pass enters " + before,
            "Check that both runs had the same loss, and the same scale on it."};
  if (after.is_null())
    return {fmt::format("Between the model's input and {}, in the {} pass", before, pass),
            "Check that both runs had the same batch and embeddings."};
  return {fmt::format("Between {} and {}, in the {} pass", plain_text(after), before, pass),
          "The fault is in code that was not captured, such as attention or an activation."};
}

std::string jump_text(const Json& jump) {
  const std::string change =
      jump.contains("factor")
          ? fmt::format("{} is {} times the unsharded one", plain_text(jump.at("tensor")),
                        short_number(jump.at("factor"), 4))
          : fmt::format("the difference jumps from {} to {}", short_number(jump.at("from"), 2),
                        short_number(jump.at("to"), 2));
  const auto [place, advice] = jump_site(jump);
  return fmt::format("{}, {}. {}", place, change, advice);
}

void add_layer_statements(const Json& report, Document& document) {
  if (const Json layer = report.value("first_different", Json()); !layer.is_null())
    document.statements.push_back({"First", fmt::format("Bits part at {}.", plain_text(layer))});
  if (report.contains("jump"))
    document.statements.push_back({"Where", jump_text(report.at("jump"))});
  if (const Json layer = report.value("first_faulty", Json()); !layer.is_null()) {
    document.statements.push_back(
        report.contains("jump")
            ? Statement{"Later", fmt::format("{} has a fault of its own.", plain_text(layer))}
            : Statement{"First", fmt::format("The first faulty layer is {}.", plain_text(layer))});
  }
}

// Empty if nothing would have been found.
std::string power_text(const Json& tensor) {
  double whole = 0;
  double in_row = 0;
  for (const auto& error : tensor.at("error")) {
    if (error.is_null()) continue;
    whole = std::max(whole, number_from(error.at("detects")));
    in_row =
        std::max(in_row, error.contains("detects_in") ? number_from(error["detects_in"].at("row"))
                                                      : HUGE_VAL);
  }
  if (!(whole > 0 && whole < 1)) return "";
  return fmt::format(
      "A scale error of {} in {} would have been found{}.", percent(whole),
      plain_text(tensor.at("name")),
      in_row > whole && in_row < 1 ? fmt::format(", or of {} in one row", percent(in_row)) : "");
}

void add_coverage(const Json& coverage, Document& document) {
  Strings parts;
  for (const char* kind : {"modules", "parameters", "gradients", "updates"}) {
    const Json& count = coverage.at(kind);
    if (count.at("total") != 0)
      parts.push_back(fmt::format("{} of {} {}", plain_text(count.at("compared")),
                                  plain_text(count.at("total")), kind));
  }
  const double least = number_from(coverage.at("sensitivity"));
  std::string text = parts.empty() ? "Nothing." : joined(parts, ", ") + '.';
  if (tone_of(document.verdict) == Tone::good)
    text += least < 1 ? fmt::format(" A difference of {} in one of those would have been found.",
                                    percent(least))
                      : " In some of those, noise would hide a difference of any size.";
  document.statements.push_back({"Seen", text});
}

void add_advice(const Json& report, Document& document) {
  Table all{"Suggested tolerances", {"tensor", "rtol", "atol", "still catches"}, {}, true};
  std::vector<Statement> lines;
  std::string power;
  for (const auto& tensor : report.at("tensors")) {
    if (power.empty() && tensor.at("verdict") != "identical") power = power_text(tensor);
    const Json& advice = tensor.at("suggested");
    if (advice.is_null() || tensor.at("verdict") == "identical") continue;
    const Strings& row = all.rows.emplace_back(
        Strings{tensor.at("name"), short_number(advice.at("rtol")), short_number(advice.at("atol")),
                percent(number_from(advice.at("catches")))});
    // Of a model's many tensors, a test compares the last output.
    const bool by_layer = report.contains("layers");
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
  for (const auto& remedy : report.value("remedies", Json::array())) {
    document.statements.push_back(
        {"Same bits",
         fmt::format("{} was run, and made {} equal.", plain_text(remedy.at("flags")),
                     remedy.at("all") == true ? "every tensor"
                                              : listed(strings_of(remedy.at("equal")), 4))});
  }
  if (!power.empty()) document.statements.push_back({"Power", power});
}

void add_trials(const Json& trials, Document& document) {
  const Json& interval = trials.at("interval");
  std::string text = fmt::format(
      "The tolerance fails by rounding alone on {} of {} seeds: {} (95% interval {} to {}).",
      plain_text(trials.at("failed_by_rounding")), plain_text(trials.at("count")),
      percent(trials.at("rate")), percent(interval.at(0)), percent(interval.at(1)));
  if (!trials.at("failing_seed").is_null())
    text += fmt::format(" One is --seed {}.", plain_text(trials.at("failing_seed")));
  if (trials.at("faulty") != 0)
    text += fmt::format(" {} show a fault; this report is of --seed {}.",
                        plain_text(trials.at("faulty")), plain_text(trials.at("reported_seed")));
  document.statements.push_back({"Trials", text});
}

std::string verdict_summary(const Json& report) {
  const std::string verdict = report.at("verdict");
  if (report.value("shared_inaccuracies", 0) > 0 && tone_of(verdict) == Tone::good)
    return "The sides agree up to rounding. In some results, both are off in the same way.";
  if (verdict == "identical")
    return report.value("one_side", false)
               ? "With one side there is nothing to differ from, and its results are as accurate "
                 "as their arithmetic allows."
               : "Both sides give the same bits, and both are right.";
  if (verdict == "rounding")
    return "The results differ, and both are as accurate as their arithmetic allows.";
  if (verdict == "precision-loss")
    return "The formula is right, but its arithmetic is narrower than the dtypes suggest.";
  return verdict == "overflow" ? "An intermediate or a result left its dtype's range."
                               : "This is not the same computation. No tolerance should cover it.";
}

}  // namespace

void describe_judgement(const Json& report, Document& document) {
  document.title = problem_title(report);
  document.summary = verdict_summary(report);
  add_tensor_table(report, document);
  add_layer_statements(report, document);
  add_causes(report, document);
  add_locations(report, document);
  if (tone_of(document.verdict) == Tone::good) add_advice(report, document);
  if (report.contains("coverage")) add_coverage(report.at("coverage"), document);
  if (report.contains("trials")) add_trials(report.at("trials"), document);
  if (report.contains("shrunk"))
    document.statements.push_back({"Smallest", report.at("shrunk").at("command"), true});
  Table gemms{"GEMMs", {"layer", "pass", "side", "m x n x k", "algorithm"}, {}, true};
  for (const auto& gemm : report.value("gemms", Json::array())) {
    gemms.rows.push_back({gemm.value("layer", "-"), gemm.at("pass"), gemm.at("side"),
                          gemm_shape(gemm), gemm.at("chosen")});
  }
  document.tables.push_back(std::move(gemms));
}

void describe_norms(const Json& report, Document& document) {
  const Json& norms = report.at("norms");
  document.title = problem_title(report);
  document.summary = tone_of(document.verdict) == Tone::good
                         ? "Rounding can explain the gap between these norms."
                         : "Rounding cannot explain the gap between these norms.";
  if (document.verdict == "identical") document.summary = "The two norms are equal.";
  document.statements.push_back(
      {"Ratio",
       fmt::format("{}, where rounding explains 1 +- {}.", short_number(norms.at("ratio"), 7),
                   short_number(norms.at("rounding_limit"), 2))});
  for (const auto& candidate : norms.at("candidates")) {
    document.statements.push_back({"Fits", fmt::format("{}: {}.", plain_text(candidate.at("name")),
                                                       plain_text(candidate.at("evidence")))});
  }
}

}  // namespace shardiff
