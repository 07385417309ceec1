#include <map>
#include <set>

#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/cuda/cublas_log.hpp"
#include "shardiff/backend/schedule.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/config/settings.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/findings_json.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/study/algos.hpp"

namespace shardiff {
namespace {

std::optional<DType> dtype_named(const std::string& name) {
  return name.starts_with("R_") || name.starts_with("C_") || name.empty()
             ? std::nullopt
             : std::optional(parse_dtype(name));
}

// The simulator's schedule for a logged GEMM, and the command that runs it.
void add_schedule(Json& json, const LoggedGemm& gemm, const std::string& gpu) {
  auto input = dtype_named(gemm.input_type);
  if (gemm.compute_type.ends_with("TF32")) input = DType::tf32;
  auto schedule = input ? known_schedule(algo_text(gemm.algo), gpu, *input, gemm.k) : std::nullopt;
  if (schedule && gemm.compute_type == "COMPUTE_16F") schedule->accumulate = DType::fp16;
  json["schedule"] = schedule ? schedule_text(*schedule) : "not known";
  if (!schedule || !gemm.pass || !input) return;
  const std::array<std::array<Index, 3>, 3> sizes{
      {{gemm.m, gemm.k, gemm.n}, {gemm.m, gemm.n, gemm.k}, {gemm.k, gemm.n, gemm.m}}};
  const auto [tokens, in, out] = sizes[static_cast<std::size_t>(*gemm.pass)];
  json["command"] = fmt::format(
      "shardiff run column-linear --tokens {} --in {} --out {} --ranks 1 --dtype {} --backend "
      "sim:{} {}",
      tokens, in, out, name_of(*input), gpu,
      shell_command({"--algo", word_for(*gemm.pass) + '@' + schedule_text(*schedule)}));
}

}  // namespace

Json log_report(const Strings& logs, const Json& settings) {
  if (logs.size() > 2)
    throw InputError("--log takes one log, or two to compare; not {}", logs.size());
  const std::string gpu = simulated_gpu_of(parse_case(settings));
  Json report = new_report("algos", settings, {});
  report["verdict"] = "identical";
  Strings notes;
  Index narrow = 0;
  std::map<std::string, std::array<std::set<std::string>, 2>> used;
  for (std::size_t side = 0; side < logs.size(); ++side) {
    const CublasLog log = read_cublas_log(logs[side]);
    report["logs"].push_back(public_path(logs[side]));
    if (log.damaged_lines > 0)
      notes.push_back(fmt::format("{} of {} could not be read.",
                                  counted(log.damaged_lines, "matmul line"),
                                  public_path(logs[side])));
    for (const auto& gemm : log.gemms) {
      const Algorithm algorithm =
          described_algorithm(gemm.algo, dtype_named(gemm.output_type).value_or(DType::fp32));
      Json json =
          gemm_json({"", gemm.pass.value_or(Pass::forward), gemm.m, gemm.n, gemm.k, algorithm},
                    side == 0 ? "first" : "second");
      if (!gemm.pass) json["pass"] = "other";
      json.update({{"problem", gemm.problem()}, {"dtype", gemm.input_type}, {"calls", gemm.calls}});
      if (!gpu.empty()) add_schedule(json, gemm, gpu);
      report["gemms"].push_back(std::move(json));
      used[gemm.problem()][side].insert(algorithm.name);
      narrow += algorithm.narrow_partials ? 1 : 0;
    }
  }
  if (narrow > 0)
    notes.push_back(
        fmt::format("Split-K adds its partial sums in 16 bits in {}: see scheme=in-place and "
                    "scheme=output-type.",
                    counted(narrow, "GEMM")));
  if (logs.size() == 2) {
    report["changed"] = Json::array();
    Index unpaired = 0;
    for (const auto& [problem, sides] : used) {
      unpaired += sides[0].empty() || sides[1].empty() ? 1 : 0;
      if (!sides[0].empty() && !sides[1].empty() && sides[0] != sides[1])
        report["changed"].push_back(
            {{"problem", problem}, {"first", sides[0]}, {"second", sides[1]}});
    }
    if (!report["changed"].empty()) report["verdict"] = "rounding";
    if (unpaired > 0)
      notes.push_back(
          fmt::format("In one log only, as shard shapes are: {}. --format markdown lists them all.",
                      counted(unpaired, "shape")));
  }
  add_notes(report, notes);
  return report;
}

}  // namespace shardiff
