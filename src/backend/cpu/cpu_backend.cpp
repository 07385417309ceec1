#include "shardiff/backend/cpu/cpu_backend.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>

#include "../host_bench.hpp"
#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/backend/schedule.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {
namespace {

SHARDIFF_VECTORISED void add_products(const float* a_row, const float* b, Index k, Index n,
                                      float* __restrict out) {
  std::fill_n(out, n, 0.0F);
  for (Index i = 0; i < k; ++i) {
    for (Index j = 0; j < n; ++j) out[j] = std::fma(a_row[i], b[(i * n) + j], out[j]);
  }
}

void openblas_product(const Gemm& gemm, float* out) {
  const auto a = widened_operand(gemm.a, gemm.options.tf32);
  const auto b = widened_operand(gemm.b, gemm.options.tf32);
  blas_multiply({gemm.m(), gemm.n(), gemm.k(), gemm.a_k_dim() == 0, gemm.b_k_dim() == 1}, a.data(),
                b.data(), out);
}

std::string blas_algorithm_name(const BlasSetting& setting) {
  return fmt::format("{}/{}", setting.core, setting.threads);
}

BlasSetting parse_blas_algorithm(const std::string& name) {
  const Strings parts = split(name, '/');
  const Index threads = parts.size() == 2 ? to_integer(parts[1]).value_or(0) : 0;
  if (threads < 1 || threads > kMaxRanks) {
    throw InputError(
        "--algo: on the cpu backend give CORE/THREADS, such as Haswell/1, or ordered; not '{}'",
        name);
  }
  return {parts[0], threads};
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name"))
      return std::string(trimmed(line.substr(line.find(':') + 1)));
  }
  return "unknown";
}

Candidates blas_candidates(const Gemm& gemm, bool exhaustive) {
  const BlasSetting now = current_blas_setting();
  const Index most = std::max(now.threads, worker_count());
  Candidates found;
  found.default_choice = blas_algorithm_name(now);
  for (const auto& core : runnable_blas_cores()) {
    for (Index threads = 1; threads <= most; ++threads) {
      if (exhaustive || threads == now.threads ||
          std::has_single_bit(static_cast<std::uint64_t>(threads))) {
        found.algorithms.push_back(
            scheduled_algorithm(blas_algorithm_name({core, threads}), gemm.options.schedule, gemm));
      }
    }
  }
  found.algorithms.push_back(scheduled_algorithm(kOrderedAlgorithm, gemm.options.schedule, gemm));
  if (!exhaustive && most > 2)
    found.cut_off.emplace_back("thread counts that are not powers of two");
  return found;
}

class CpuBackend : public Backend {
 public:
  [[nodiscard]] std::string name() const override { return "cpu"; }

  [[nodiscard]] Environment environment() const override {
    static const std::string processor = processor_name();
    const BlasSetting now = current_blas_setting();
    return {{"device", processor},
            {"openblas", openblas_version()},
            {"openblas_core", now.core},
            {"openblas_threads", std::to_string(now.threads)}};
  }

  GemmResult gemm(const Gemm& gemm) override {
    const Schedule& schedule = gemm.options.schedule;
    const std::string pinned = pinned_algorithm(gemm);
    if (pinned == kOrderedAlgorithm) {
      return {run_schedule(gemm, schedule, ordered_product),
              scheduled_algorithm(pinned, schedule, gemm)};
    }
    const BlasSetting setting =
        pinned.empty() ? current_blas_setting() : parse_blas_algorithm(pinned);
    const ScopedBlasSetting scope(setting);
    return {run_schedule(gemm, schedule, openblas_product),
            scheduled_algorithm(blas_algorithm_name(setting), schedule, gemm)};
  }

  std::unique_ptr<GemmBench> bench(const Gemm& gemm) override {
    return host_bench(*this, gemm, true,
                      [gemm](bool exhaustive) { return blas_candidates(gemm, exhaustive); });
  }
};

}  // namespace

Buffer<float> widened_operand(const Tensor& matrix, bool tf32, bool transpose) {
  Buffer<float> values(matrix.size());
  parallel_runs(matrix.size(), 4 * kGrain, [&](Index begin, Index count) {
    matrix.read(begin, count, &values[begin]);
    if (tf32 && matrix.dtype() == DType::fp32) round_all(DType::tf32, &values[begin], count);
  });
  if (!transpose) return values;
  Buffer<float> turned(matrix.size());
  const Index rows = matrix.rows();
  const Index cols = matrix.cols();
  constexpr Index kBand = 32;  // rows whose cache lines stay loaded while their columns are written
  const auto turn_band = [&](Index begin, Index count) {
    for (Index col = 0; col < cols; ++col) {
      for (Index row = begin; row < begin + count; ++row)
        turned[(col * rows) + row] = values[(row * cols) + col];
    }
  };
  parallel_runs(rows, std::max(kBand, kGrain / cols), turn_band);
  return turned;
}

void ordered_product(const Gemm& gemm, float* out) {
  const auto a = widened_operand(gemm.a, gemm.options.tf32, gemm.a_k_dim() == 0);
  const auto b = widened_operand(gemm.b, gemm.options.tf32, gemm.b_k_dim() == 1);
  const Index n = gemm.n();
  const Index k = gemm.k();
  parallel_runs(gemm.m(), ceil_div(16 * kGrain, n * k), [&](Index begin, Index count) {
    for (Index row = begin; row < begin + count; ++row)
      add_products(&a[row * k], b.data(), k, n, out + (row * n));
  });
}

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace shardiff
