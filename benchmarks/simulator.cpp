// The simulator's speed beside OpenBLAS sgemm. Run with SHARDIFF_THREADS=1 OPENBLAS_NUM_THREADS=1.
#include <fmt/format.h>

#include <chrono>

#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/ops/operands.hpp"

namespace shardiff {
namespace {

// The best of five, in billions of multiply-adds a second.
double rate(Backend& backend, DType dtype) {
  constexpr Index kSize = 1024;
  const auto matrix = [&](const char* name) {
    return draw_operand({name, {kSize, kSize}, Operand::Kind::activation, dtype}, Data::normal, 0);
  };
  const Gemm gemm{Pass::forward, matrix("a"), matrix("b"), dtype};
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::ignore = backend.gemm(gemm);
    best = std::max(
        best, kSize * kSize * kSize /
                  std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
                      .count());
  }
  return best;
}

}  // namespace
}  // namespace shardiff

int main() {  // NOLINT(bugprone-exception-escape): a failure may as well end the benchmark
  using namespace shardiff;
  const double sgemm = rate(*make_cpu_backend(), DType::fp32);
  fmt::print("{}\nOpenBLAS sgemm {:5.1f} billion multiply-adds a second\n",
             counted(worker_count(), "thread"), sgemm);
  for (const char* gpu : {"h100", "a100"}) {
    const double simulated = rate(*make_sim_backend(gpu), DType::bf16);
    fmt::print("sim:{} bf16  {:5.1f}, or {:.1f} times sgemm's time\n", gpu, simulated,
               sgemm / simulated);
  }
}
