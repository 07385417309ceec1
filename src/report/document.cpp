#include "shardiff/report/document.hpp"

#include <utility>

#include "describe.hpp"
#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/command_line.hpp"

namespace shardiff {
namespace {

void describe(const Report& /*report*/, const NotRunBody& body, Document& document) {
  document.summary = body.message;
}

void describe(const Report& /*report*/, const std::monostate& /*body*/, Document& /*document*/) {}

// What a sentence has in common with those that say the same of other layers.
std::string kind_of_sentence(const std::string& sentence) {
  Strings words = split(without_numbers(sentence), ' ');
  std::erase_if(words, [](const std::string& word) {
    const auto mark = word.find_first_of("./#");
    return mark != std::string::npos && (mark + 1 < word.size() || word[mark] == '#');
  });
  return joined(words, " ");
}

void add_each_kind_once(const char* label, const Strings& sentences, Document& document) {
  std::map<std::string, Index> counts;
  for (const auto& sentence : sentences) ++counts[kind_of_sentence(sentence)];
  for (const auto& sentence : sentences) {
    const Index others = std::exchange(counts[kind_of_sentence(sentence)], 0) - 1;
    if (others < 0) continue;
    document.statements.push_back(
        {label, others == 0
                    ? sentence
                    : fmt::format("{} The JSON report has {} more like this.", sentence, others)});
  }
}

}  // namespace

Document describe(const Report& report) {
  Document document{.title = report.command, .verdict = word_for(report.verdict)};
  std::visit([&](const auto& body) { describe(report, body, document); }, report.body);
  Strings missing;
  for (const auto& [what, remedy] : report.missing)
    missing.push_back(fmt::format("{}. {}", what, remedy));
  add_each_kind_once("Missing", missing, document);
  if (!report.missing.empty() && report.verdict == Outcome::inconclusive)
    document.summary = "No fault was found, but there is too little evidence for a pass.";
  for (const auto& [what, detail] : report.adjusted)
    document.statements.push_back({"Adjusted", detail});
  add_each_kind_once("Note", report.notes, document);
  Table environment{"Environment", {"setting", "value"}, {}, report.as<DoctorBody>() == nullptr};
  for (const auto& [key, value] : report.environment) environment.rows.push_back({key, value});
  document.tables.push_back(std::move(environment));
  std::erase_if(document.tables, [](const Table& table) { return table.rows.empty(); });
  document.command = reproducing_command(report);
  return document;
}

std::string short_number(std::optional<double> number, int digits) {
  return number ? fmt::format("{:.{}g}", *number, digits) : "-";
}

std::string relative_size(double size) {
  return size < 1e-5 ? short_number(size, 2) : percent(size);
}

std::string problem_title(const Report& report) {
  const auto fact = [&](const char* key) { return value_in(report.environment, key).value_or(""); };
  std::string where = fact("backend");
  if (where == "cpu") {
    where += report.config.value("algo", "") == kOrderedAlgorithm
                 ? " (ordered sums)"
                 : fmt::format(" (OpenBLAS {})", fact("openblas_core"));
  }
  if (where == "cuda") where += fmt::format(" ({})", fact("device"));
  if (where.starts_with("sim:")) where += " (simulated)";
  Strings parts{report.config.value("label", ""), report.problem, where};
  std::erase(parts, "");
  return joined(parts, "  ");
}

std::string gemm_shape(const GemmEntry& gemm) {
  return fmt::format("{} x {} x {}", gemm.m, gemm.n, gemm.k);
}

}  // namespace shardiff
