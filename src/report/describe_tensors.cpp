// The reports of run, check and compare.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardiff/numeric/tensor.hpp"
#include "shardiff/report/document.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kScreenRows = 12;

std::string share_of(const Json& count, const Json& tensor) {
  if (count == 0) return "0";
  return percent(count.get<double>() /
                 static_cast<double>(element_count(tensor.at("shape").get<Shape>())));
}

Strings difference_cells(const Json& tensor) {
  if (!tensor.contains("bitwise")) return {tensor.at("name"), "-", "-", "-"};
  const Json& mismatched = tensor.at("tolerance").at("mismatched");
  return {tensor.at("name"), share_of(tensor["bitwise"].at("different"), tensor),
          short_number(tensor["bitwise"].at("max_abs")),
          mismatched == 0 ? "passes" : fmt::format("fails ({})", share_of(mismatched, tensor))};
}

std::string sigma_text(const Json& error) {
  if (error.is_null()) return "-";
  const double rms = number_from(error.at("rms_sigmas"));
  return rms < 100 ? fmt::format("{:.1f}", rms) : fmt::format("{:.3g}", rms);
}

bool is_bad(const Json& entry) {
  return tone_of(entry.at("verdict").get<std::string>()) == Tone::bad;
}

// Shows a screenful: faults, then differences, spread over the table so that their growth shows.
// The whole table goes with the details.
void add_screenful(Document& document, const Table& all, const Json& entries) {
  std::vector<std::size_t> shown(all.rows.size());
  std::iota(shown.begin(), shown.end(), 0);
  const std::size_t step = (shown.size() / kScreenRows) + 1;
  std::ranges::stable_sort(shown, {}, [&](std::size_t i) {
    return std::tuple(!is_bad(entries[i]), entries[i].at("verdict") == "identical",
                      is_bad(entries[i]) ? 0 : i % step);
  });
  shown.resize(std::min(shown.size(), kScreenRows));
  std::ranges::sort(shown);
  Table screenful{"", all.header};
  for (const std::size_t i : shown) screenful.rows.push_back(all.rows[i]);
  if (shown.size() < all.rows.size())
    screenful.rows.push_back({fmt::format("({} more)", all.rows.size() - shown.size())});
  document.tables.push_back(screenful);
  if (shown.size() < all.rows.size()) document.tables.push_back(all);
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
  if (!report.contains("layers")) return add_screenful(document, table, report["tensors"]);
  Table layers{
      "All layers", {"layer", "kind", "inputs differ", "outputs differ", "verdict"}, {}, true};
  const auto size = [](const Json& value) {
    return number_from(value) == 0 ? "0" : fmt::format("{:.1e}", number_from(value));
  };
  for (const auto& layer : report["layers"]) {
    layers.rows.push_back(
        {layer.at("name"), layer.at("kind"), size(layer.at("input_difference")),
         size(layer.at("output_difference")),
         layer.at("inherited") == true && !is_bad(layer) ? "inherited" : layer.at("verdict")});
  }
  add_screenful(document, layers, report["layers"]);
  document.tables.push_back(std::move(table));
}

void add_causes(const Json& report, Document& document) {
  const bool faulty = tone_of(document.verdict) == Tone::bad;
  std::size_t shown = 0;
  Strings remedies;
  for (const auto& cause : report.at("causes")) {
    if ((faulty && (!is_bad(cause) || cause.value("allowed", false))) || ++shown > 4) continue;
    const std::string side = cause.at("side");
    const std::string whose =
        side == "both" ? " on both sides" : fmt::format(" on the {} side", side);
    document.statements.push_back(
        {"Why", fmt::format("{} in {}{}{}: {}.", plain_text(cause.at("name")),
                            listed(strings_of(cause.at("tensors")), 3),
                            is_bad(cause) && side != "actual" ? whose : "",
                            cause.value("allowed", false) ? " (allowed)" : "",
                            plain_text(cause.at("evidence")))});
    if (faulty && cause.contains("remedy") &&
        std::ranges::count(remedies, plain_text(cause["remedy"])) == 0)
      remedies.push_back(cause["remedy"]);
  }
  if (shown > 4)
    document.statements.push_back({"Why", fmt::format("The JSON report has {} more.", shown - 4)});
  for (const auto& remedy : remedies) document.statements.push_back({"Fix", remedy});
}

bool has_cause(const Json& report, const Json& tensor) {
  return std::ranges::any_of(report.at("causes"), [&](const Json& cause) {
    return is_bad(cause) && std::ranges::count(cause.at("tensors"), tensor.at("name")) > 0;
  });
}

void add_locations(const Json& report, Document& document) {
  std::size_t shown = 0;
  for (const auto& tensor : report.at("tensors")) {
    for (const auto& [side, error] : tensor.at("error").items()) {
      if (!is_bad(tensor) || !error.contains("location") ||
          shown >= (has_cause(report, tensor) ? 1U : 3U))
        continue;
      ++shown;
      document.statements.push_back(
          {"Where",
           fmt::format(
               "{} ({}), {}.{}{}", plain_text(tensor.at("name")), side,
               plain_text(error["location"].at("text")),
               error.at("proven") == true ? " Proven: beyond the worst-case rounding error." : "",
               has_cause(report, tensor) ? "" : " No known cause fits.")});
    }
  }
}

void add_layer_statements(const Json& report, Document& document) {
  if (!report.value("first_different", Json()).is_null())
    document.statements.push_back(
        {"First", fmt::format("Bits part at {}.", plain_text(report["first_different"]))});
  if (!report.value("first_faulty", Json()).is_null())
    document.statements.push_back({"First", fmt::format("The first faulty layer is {}.",
                                                        plain_text(report["first_faulty"]))});
  if (!report.contains("jump")) return;
  const Json& jump = report["jump"];
  document.statements.push_back(
      {"Where",
       fmt::format("Between {} and {}, in the {} pass, the difference jumps from {} to {}. The "
                   "fault is in code that was not captured, such as attention.",
                   jump.at("after").is_null() ? "the model's input" : plain_text(jump["after"]),
                   plain_text(jump.at("before")), plain_text(jump.at("pass")),
                   short_number(jump.at("from"), 2), short_number(jump.at("to"), 2))});
}

void add_advice(const Json& report, Document& document) {
  Table all{"Suggested tolerances", {"tensor", "rtol", "atol", "still catches"}, {}, true};
  std::vector<Statement> lines;
  std::string power;
  for (const auto& tensor : report.at("tensors")) {
    double detects = 0;
    for (const auto& error : tensor.at("error"))
      detects = std::max(detects, error.is_null() ? 0 : number_from(error.at("detects")));
    if (power.empty() && detects > 0 && tensor.at("verdict") != "identical")
      power = fmt::format("A scale error of {} in {} would have been found.", percent(detects),
                          plain_text(tensor.at("name")));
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
    text += fmt::format(" One is --seed {}.", plain_text(trials["failing_seed"]));
  if (trials.at("faulty") != 0)
    text += fmt::format(" {} show a fault; this report is of --seed {}.",
                        plain_text(trials["faulty"]), plain_text(trials.at("reported_seed")));
  document.statements.push_back({"Trials", text});
}

std::string verdict_summary(const Json& report) {
  const std::string verdict = report.at("verdict");
  if (verdict == "identical")
    return report.value("one_side", false)
               ? "The results are as accurate as their arithmetic allows."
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
  if (report.contains("trials")) add_trials(report["trials"], document);
  if (report.contains("shrunk"))
    document.statements.push_back({"Smallest", report["shrunk"].at("command"), true});
  Table gemms{"GEMMs", {"layer", "pass", "side", "m x n x k", "algorithm"}, {}, true};
  for (const auto& gemm : report.value("gemms", Json::array())) {
    gemms.rows.push_back({gemm.value("layer", "-"), gemm.at("pass"), gemm.at("side"),
                          joined(strings_of({gemm.at("m"), gemm.at("n"), gemm.at("k")}), " x "),
                          gemm.at("chosen")});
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

void describe_comparison(const Json& report, Document& document) {
  document.title = problem_title(report);
  document.summary =
      "Some tensors do not match. Without operands, compare cannot say which side is wrong.";
  if (document.verdict == "identical") document.summary = "Every tensor has the same bits.";
  if (document.verdict == "close")
    document.summary =
        "The bits differ, within the tolerance. Only check can say whether that is rounding.";
  Table table{"All tensors",
              {"tensor", "bits differ", "max abs", "assert_close", "max ULPs", "verdict"},
              {},
              true};
  std::size_t problems = 0;
  for (const auto& tensor : report.at("tensors")) {
    Strings& row = table.rows.emplace_back(difference_cells(tensor));
    row.push_back(tensor.contains("bitwise") ? plain_text(tensor["bitwise"].at("max_ulps")) : "-");
    row.push_back(tensor.at("verdict"));
    if (tensor.contains("problem") && ++problems <= 4)
      document.statements.push_back(
          {"Shape", fmt::format("{}: {}", row[0], plain_text(tensor["problem"]))});
  }
  add_screenful(document, table, report["tensors"]);
  add_causes(report, document);
  for (const auto& [key, side] :
       {std::pair{"only_expected", "expected"}, {"only_actual", "actual"}}) {
    if (!report.at(key).empty())
      document.statements.push_back(
          {"Only", fmt::format("On the {} side: {}.", side, listed(strings_of(report[key]), 6))});
  }
}

}  // namespace shardiff
