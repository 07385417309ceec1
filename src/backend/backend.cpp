#include "shardiff/backend/backend.hpp"

#include <algorithm>
#include <cstdlib>

#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {

Gemm Gemm::along_k(Range range) const {
  return {pass, slice(a, a_k_dim(), range), slice(b, b_k_dim(), range), out, options};
}

void Backend::for_each_batch(Index rows, Index cols, Index multiple,
                             const std::function<void(Range)>& work) {
  const Index batch = round_up(ceil_div(kGrain, std::max<Index>(cols, 1)), multiple);
  parallel_runs(rows, batch, [&](Index begin, Index count) { work({begin, count}); });
}

bool runs_on_gpu(const BackendSettings& settings) {
  return settings.name == "cuda" || (settings.name == "auto" && gpu_is_present());
}

std::unique_ptr<Backend> make_backend(const BackendSettings& settings) {
  const std::string& name = settings.name;
  if (runs_on_gpu(settings)) return make_cuda_backend(settings);
  if (name == "cpu" || name == "auto") return make_cpu_backend();
  if (settings.simulated()) return make_sim_backend(simulated_gpu_of(settings));
  throw InputError("unknown backend '{}': use auto, cpu, cuda, or sim:GPU such as sim:h100", name);
}

std::string gemm_key(Pass pass, Index m, Index n, Index k) {
  return fmt::format("{}:{}x{}x{}", word_for(pass), m, n, k);
}

std::string pinned_algorithm(const Gemm& gemm) {
  for (const auto& pin : split(gemm.options.algo, ';')) {
    const auto at = pin.find('@');
    if (at == std::string::npos) return pin;
    const std::string target = pin.substr(0, at);
    const Strings passes = spellings<Pass>();
    if (std::ranges::count(passes, target.substr(0, target.find(':'))) == 0) {
      throw InputError("--algo: '{}' is not one of {}", target, joined(passes, ", "));
    }
    if (target == word_for(gemm.pass) ||
        target == gemm_key(gemm.pass, gemm.m(), gemm.n(), gemm.k()))
      return pin.substr(at + 1);
  }
  return "";
}

void add_variables(Environment& environment, const Strings& names) {
  for (const auto& name : names) {
    const char* value = std::getenv(name.c_str());
    if (value == nullptr) continue;
    // A path could hold a user's name.
    environment.emplace_back(
        name, std::string_view(value).find('/') == std::string_view::npos ? value : "(a path)");
  }
}

}  // namespace shardiff
