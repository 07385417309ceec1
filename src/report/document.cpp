#include "shardiff/report/document.hpp"

#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/describe.hpp"

namespace shardiff {
namespace {

using Describer = void (*)(const Json&, Document&);

Describer describer_for(const Json& report) {
  const std::string command = report.at("command");
  if (report.contains("norms")) return describe_norms;
  if (report.contains("logs")) return describe_log;
  for (const auto& [name, describer] :
       {std::pair<std::string_view, Describer>{"run", describe_judgement},
        {"check", describe_judgement},
        {"compare", describe_comparison},
        {"algos", describe_algorithms},
        {"sweep", describe_sweep},
        {"diff", describe_diff},
        {"replay", describe_replay},
        {"doctor", describe_doctor}}) {
    if (name == command) return describer;
  }
  throw InputError("'{}' is not a command that writes reports", command);
}

}  // namespace

Document describe(const Json& report) {
  Document document{.title = report.at("command"),
                    .verdict = report.at("verdict"),
                    .summary = report.value("message", "")};
  if (document.summary.empty()) describer_for(report)(report, document);
  for (const auto& missing : report.value("missing", Json::array())) {
    document.statements.push_back({"Missing", fmt::format("{}. {}", plain_text(missing.at("what")),
                                                          plain_text(missing.at("remedy")))});
  }
  if (report.contains("missing") && document.verdict == "inconclusive")
    document.summary = "No fault was found, but there is too little evidence for a pass.";
  for (const auto& note : strings_of(report.value("notes", Json::array())))
    document.statements.push_back({"Note", note});
  Table environment{"Environment", {"setting", "value"}, {}, report.at("command") != "doctor"};
  for (const auto& [key, value] : report.at("environment").items())
    environment.rows.push_back({key, plain_text(value)});
  document.tables.push_back(std::move(environment));
  std::erase_if(document.tables, [](const Table& table) { return table.rows.empty(); });
  document.command = reproducing_command(report);
  return document;
}

std::string short_number(const Json& number, int digits) {
  return number.is_null() ? "-" : fmt::format("{:.{}g}", number_from(number), digits);
}

Strings strings_of(const Json& list) {
  Strings texts;
  for (const auto& item : list) texts.push_back(plain_text(item));
  return texts;
}

std::string problem_title(const Json& report) {
  const Json& environment = report.at("environment");
  std::string where = environment.value("backend", "");
  if (where == "cpu") {
    where += report.at("config").value("algo", "") == kOrderedAlgorithm
                 ? " (ordered sums)"
                 : fmt::format(" (OpenBLAS {})", environment.value("openblas_core", ""));
  }
  if (where == "cuda") where += fmt::format(" ({})", environment.value("device", ""));
  if (where.starts_with("sim:")) where += " (simulated)";
  Strings parts{report.at("config").value("label", ""), report.value("problem", ""), where};
  std::erase(parts, "");
  return joined(parts, "  ");
}

std::string gemm_shape(const Json& gemm) {
  return joined(strings_of({gemm.at("m"), gemm.at("n"), gemm.at("k")}), " x ");
}

}  // namespace shardiff
