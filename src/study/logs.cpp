#include <algorithm>
#include <map>
#include <set>

#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/cuda/cublas_log.hpp"
#include "shardiff/backend/schedule.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/study/algos.hpp"

namespace shardiff {
namespace {

std::optional<DType> dtype_named(const std::string& name) {
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

// The operands' type as the arithmetic sees it, for the compute types that are simulated.
std::optional<DType> simulated_input(const LoggedGemm& gemm) {
  if (gemm.compute_type == "COMPUTE_32F_FAST_TF32" && gemm.input_type == "fp32") return DType::tf32;
  const bool plain = gemm.compute_type == "COMPUTE_32F" || gemm.compute_type == "COMPUTE_16F";
  return plain ? dtype_named(gemm.input_type) : std::nullopt;
}

// These act on the finished sum, so they leave its order as it is.
bool follows_the_sum(const std::string& setting) {
  return setting == "aScalePointer" || setting == "bScalePointer" || setting == "beta=1";
}

// The simulator's schedule for a logged GEMM, and a command that computes the same product.
void add_schedule(LoggedEntry& entry, const LoggedGemm& gemm, const std::string& gpu) {
  entry.schedule = "not known";
  const auto input = simulated_input(gemm);
  const auto output = dtype_named(gemm.output_type);
  if (!input || !output || !gemm.unknown_algo_fields.empty() ||
      !std::ranges::all_of(gemm.settings, follows_the_sum))
    return;
  auto schedule = known_schedule(algo_text(gemm.algo), gpu, *input, gemm.k);
  if (!schedule) return;
  if (gemm.compute_type == "COMPUTE_16F") schedule->accumulate = DType::fp16;
  entry.schedule = schedule_text(*schedule);
  if (!gemm.settings.empty() || is_fp8(*output)) return;
  // The simulator's bits do not depend on the transposes, so any pass of these sizes will do.
  const Pass pass = gemm.pass.value_or(Pass::forward);
  const std::array<std::array<Index, 3>, 3> sizes{
      {{gemm.m, gemm.k, gemm.n}, {gemm.m, gemm.n, gemm.k}, {gemm.k, gemm.n, gemm.m}}};
  const auto [tokens, in, out] = sizes[static_cast<std::size_t>(pass)];
  entry.command = fmt::format(
      "shardiff run column-linear --tokens {} --in {} --out {} --ranks 1 --dtype {}{}{} --backend "
      "sim:{} {}",
      tokens, in, out, name_of(*input),
      *output == storage_of(*input) ? "" : " --out-dtype " + gemm.output_type,
      gemm.bias ? "" : " --bias none", gpu,
      shell_command({"--algo", word_for(pass) + '@' + schedule_text(*schedule)}));
}

LoggedEntry logged_entry(const LoggedGemm& gemm, const char* side, const std::string& gpu) {
  Algorithm algorithm =
      described_algorithm(gemm.algo, dtype_named(gemm.output_type).value_or(DType::fp32));
  algorithm.name = gemm.algorithm();
  const GemmRecord record{"", gemm.pass.value_or(Pass::forward), gemm.m, gemm.n, gemm.k, algorithm};
  LoggedEntry entry{gemm_entry(record, side), gemm.problem(), gemm.input_type, gemm.settings,
                    gemm.calls};
  if (!gemm.pass) entry.pass = "other";
  if (!gpu.empty()) add_schedule(entry, gemm, gpu);
  return entry;
}

// The GEMMs of one shape in each of two logs.
using ShapeUses = std::array<std::vector<const LoggedGemm*>, 2>;

// An entry of `changed`, if `describe` tells the two logs' GEMMs apart.
std::optional<LogChange> change_in(const ShapeUses& uses, const char* what,
                                   const std::function<std::string(const LoggedGemm&)>& describe) {
  std::array<std::set<std::string>, 2> seen;
  for (const std::size_t side : {0U, 1U}) {
    for (const LoggedGemm* gemm : uses[side]) seen[side].insert(describe(*gemm));
  }
  if (seen[0] == seen[1]) return std::nullopt;
  return LogChange{uses[0].front()->problem(),
                   what,
                   {seen[0].begin(), seen[0].end()},
                   {seen[1].begin(), seen[1].end()}};
}

std::vector<LogChange> changes_in(const ShapeUses& uses) {
  if (auto change = change_in(uses, "problem", &LoggedGemm::arithmetic)) return {*change};
  std::map<std::string, ShapeUses> by_problem;
  for (const std::size_t side : {0U, 1U}) {
    for (const LoggedGemm* gemm : uses[side]) by_problem[gemm->arithmetic()][side].push_back(gemm);
  }
  std::vector<LogChange> changes;
  for (const auto& [arithmetic, same_problem] : by_problem) {
    auto change = change_in(same_problem, "algorithm", &LoggedGemm::algorithm);
    // cuBLAS promises equal bits only for an equal number of multiprocessors.
    if (!change) {
      change = change_in(same_problem, "algorithm", [](const LoggedGemm& gemm) {
        return fmt::format("{} smCountTarget={}", gemm.algorithm(), gemm.sm_count);
      });
    }
    if (change) changes.push_back(*change);
  }
  return changes;
}

void compare_logs(const std::vector<CublasLog>& logs, Report& report) {
  std::map<std::string, ShapeUses> by_shape;
  for (const std::size_t side : {0U, 1U}) {
    for (const auto& gemm : logs[side].gemms) by_shape[gemm.shape()][side].push_back(&gemm);
  }
  const auto unpaired = static_cast<Index>(std::erase_if(by_shape, [](const auto& entry) {
    return entry.second[0].empty() || entry.second[1].empty();
  }));
  std::vector<LogChange> changed;
  for (const auto& [shape, uses] : by_shape) {
    for (const auto& change : changes_in(uses)) changed.push_back(change);
  }
  const bool whole = unpaired + logs[0].damaged_lines + logs[1].damaged_lines == 0;
  report.verdict = whole ? Outcome::identical : Outcome::same;
  if (by_shape.empty()) report.verdict = Outcome::inconclusive;
  if (!changed.empty()) report.verdict = Outcome::rounding;
  if (std::ranges::count(changed, "problem", &LogChange::what) > 0)
    report.verdict = Outcome::changed;
  std::get<LogBody>(report.body).compared = std::ssize(by_shape);
  std::get<LogBody>(report.body).changed = changed;
  if (unpaired > 0)
    add_notes(report,
              {fmt::format(
                  "Only one log has {}, as is usual for shards. --format markdown lists them all.",
                  counted(unpaired, "shape"))});
}

}  // namespace

Report log_report(const Strings& paths, const Json& settings) {
  if (paths.size() > 2)
    throw InputError("--log takes one log, or two to compare; not {}", paths.size());
  const std::string gpu = simulated_gpu_of(backend_settings(parse_case(settings)));
  Report report = new_report("algos", settings, {});
  report.verdict = Outcome::listed;
  auto& body = report.body.emplace<LogBody>();
  Strings notes;
  Index narrow = 0;
  std::vector<CublasLog> logs;
  for (const auto& path : paths) {
    const CublasLog& log = logs.emplace_back(read_cublas_log(path));
    body.logs.push_back(public_path(path));
    if (log.damaged_lines > 0)
      notes.push_back(fmt::format("{} of {} could not be read.",
                                  counted(log.damaged_lines, "matmul line"), public_path(path)));
    for (const auto& gemm : log.gemms) {
      body.gemms.push_back(logged_entry(gemm, logs.size() == 1 ? "first" : "second", gpu));
      narrow += body.gemms.back().narrow_partials ? 1 : 0;
    }
  }
  if (narrow > 0)
    notes.push_back(
        fmt::format("Split-K adds its partial sums in 16 bits in {}: see scheme=in-place and "
                    "scheme=output-type.",
                    counted(narrow, "GEMM")));
  add_notes(report, notes);
  if (logs.size() == 2) compare_logs(logs, report);
  return report;
}

}  // namespace shardiff
