#include "shardiff/study/doctor.hpp"

#include <algorithm>

#include "python_check.hpp"
#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/collective/process_group.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/diff.hpp"
#include "shardiff/study/run.hpp"
#include "vectors.hpp"

namespace shardiff {
namespace {

void add_check(Report& report, const std::string& name, std::string_view status,
               const std::string& detail) {
  std::get<DoctorBody>(report.body)
      .checks.push_back({name, std::string(status), public_text(detail)});
  if (status == "failed") report.verdict = Outcome::failed;
}

// Sizes that divide by nothing, and that reach a second step of every kernel's loops.
std::vector<Json> small_cases() {
  const Json sizes = {{"tokens", 37},   {"in", 150},           {"out", 70},
                      {"hidden", 1100}, {"elements", 250'000}, {"ranks", 3}};
  std::vector<Json> cases;
  for (const char* dtype : {"fp32", "tf32", "fp16", "bf16"}) {
    for (const Json& variant :
         {Json{{"op", "column-linear"}}, Json{{"op", "row-linear"}},
          Json{{"op", "layernorm"}, {"sharded.norm", "apex"}},
          Json{{"op", "rmsnorm"}, {"split", "hidden"}, {"sharded.norm", "llama"}},
          Json{{"op", "clip"}}}) {
      cases.push_back(overlaid(overlaid(sizes, variant), {{"dtype", dtype}}));
    }
  }
  return cases;
}

// bf16 and tf32 came with compute capability 8. From there on, a refusal is a failure.
bool may_lack(const std::string& backend, const Json& small, const Json& settings) {
  if (small["dtype"] != "bf16" && small["dtype"] != "tf32") return false;
  if (backend != "cuda") return true;
  const Environment facts =
      make_cuda_backend(backend_settings(parse_case(settings)))->environment();
  const auto capability =
      std::ranges::find(facts, "compute_capability", &Environment::value_type::first);
  return to_real(capability->second) < 8;
}

// Every result must be right. On a GPU, the norms and clipping must also have the host's bits.
void check_backend(Report& report, const std::string& backend, const Json& settings) {
  Index passed = 0;
  for (const auto& small : small_cases()) {
    const bool linear = plain_text(small["op"]).ends_with("linear");
    if (backend.starts_with("sim:") && !linear) continue;  // those are the host's kernels
    try {
      const Report result =
          run_case(overlaid(overlaid(small, settings), {{"backend", backend}}), {.brief = true});
      if (exit_status(result) != 0)
        return add_check(
            report, backend, "failed",
            fmt::format("{}: {}", word_for(result.verdict), reproducing_command(result)));
      if (backend == "cuda" && !linear &&
          result_hashes(result) !=
              result_hashes(run_case(overlaid(small, {{"backend", "cpu"}}), {.brief = true}))) {
        return add_check(report, backend, "failed",
                         "the device's bits are not the host's: " + reproducing_command(result));
      }
      ++passed;
    } catch (const BackendError& error) {
      if (dynamic_cast<const Unsupported*>(&error) && may_lack(backend, small, settings)) continue;
      report.status = 3;
      return add_check(report, backend, "failed", error.what());
    }
  }
  add_check(report, backend, "ok",
            fmt::format("{} agree with fp64{}", counted(passed, "case"),
                        backend == "cuda" ? "; norms and clipping have the host's bits" : ""));
}

void check_gpu(Report& report, const Case& config, const Json& settings) {
  check_backend(report, "cuda", settings);
  if (report.status) return;
  for (const auto& [key, value] : make_cuda_backend(backend_settings(config))->environment())
    entry_for(report.environment, key == "device" ? "gpu" : key) = value;
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    try {
      std::get<DoctorBody>(report.body)
          .capabilities.emplace_back(name_of(dtype),
                                     algorithm_capabilities(backend_settings(config), dtype));
    } catch (const Unsupported&) {
      continue;
    }
  }
}

void add_vector_checks(Report& report, const std::string& folder) {
  Index cases = 0;
  Index matched = 0;
  const auto checks = check_vectors(folder);
  for (const auto& check : checks) {
    cases += check.cases;
    matched += check.matched;
    if (check.matched < check.cases)
      add_check(report, check.file, "failed",
                fmt::format("{} of {} match", check.matched, check.cases));
  }
  std::get<DoctorBody>(report.body).vectors = {std::ssize(checks), cases, matched};
  add_check(report, "vectors", matched == cases ? "ok" : "failed",
            fmt::format("{} of {} dot products in {} match the simulator bit for bit", matched,
                        cases, counted(std::ssize(checks), "file")));
}

}  // namespace

Report doctor(const DoctorRequest& request) {
  const Case config = parse_case(request.settings);
  Report report =
      new_report("doctor", request.settings,
                 make_backend(backend_settings(parse_case({{"backend", "cpu"}})))->environment());
  report.verdict = Outcome::ok;
  const auto& body = report.body.emplace<DoctorBody>();
  if (!request.record.empty())
    add_check(report, "record", "ok",
              "wrote " + counted(record_vectors(backend_settings(config), request.record), "file"));
  if (!request.vectors.empty()) add_vector_checks(report, request.vectors);
  if (!body.checks.empty()) return report;

  if (config[kBackend] == "auto") {
    const std::string python = backend_settings(config).libraries.python;
    for (const auto& [name, status, detail] :
         check_python(python.empty() ? "python3" : python, request.package))
      add_check(report, name, status, detail);
  }
  add_check(report, "openblas", "found",
            fmt::format("{}; can run {}", openblas_version(), joined(runnable_blas_cores(), ", ")));
  add_check(report, "mpi", mpi_version() ? "found" : "missing",
            mpi_version().value_or("not in this build: install MPI and build with -Dmpi=enabled"));
  for (const auto& probe : probe_cuda(backend_settings(config).libraries))
    add_check(report, probe.name == "cuda" ? "driver" : probe.name,
              probe.found ? "found" : "missing", probe.detail);
  if (runs_on_gpu(backend_settings(config))) check_gpu(report, config, request.settings);
  Strings backends{config[kBackend]};
  if (config[kBackend] == "auto") backends = {"cpu"};
  for (const auto& gpu : config[kBackend] == "auto" ? simulated_gpus() : Strings{})
    backends.push_back("sim:" + gpu);
  for (const auto& backend : backends) {
    if (backend != "cuda") check_backend(report, backend, request.settings);
  }
  return report;
}

}  // namespace shardiff
