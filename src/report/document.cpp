#include "shardiff/report/document.hpp"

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

}  // namespace

Document describe(const Report& report) {
  Document document{.title = report.command, .verdict = word_for(report.verdict)};
  std::visit([&](const auto& body) { describe(report, body, document); }, report.body);
  for (const auto& [what, remedy] : report.missing)
    document.statements.push_back({"Missing", fmt::format("{}. {}", what, remedy)});
  if (!report.missing.empty() && report.verdict == Outcome::inconclusive)
    document.summary = "No fault was found, but there is too little evidence for a pass.";
  for (const auto& note : report.notes) document.statements.push_back({"Note", note});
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
