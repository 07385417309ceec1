// Runs each algorithm of one GEMM under guard.
#include <algorithm>
#include <bit>

#include "shardiff/backend/cuda/matmul.hpp"

namespace shardiff {
namespace {

class CudaBench : public GemmBench {
 public:
  CudaBench(CublasContext& context, const Gemm& gemm) : matmul_(context, gemm) {}

  Candidates enumerate(bool exhaustive) override { return search_algorithms(matmul_, exhaustive); }

  // Two runs on different poison: an element that is never written differs between them.
  std::optional<Attempt> attempt(const Algorithm& algorithm) override {
    const bool classic = parse_algo(algorithm.name).classic;
    const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.opaque);
    Attempt attempt;
    bool guards_held = true;
    for (const unsigned char poison : {0x7b, 0xff}) {
      matmul_.prepare(poison, classic);
      cublasStatus_t status{};
      const double taken = matmul_.context.device.microseconds_for([&] {
        status = classic ? matmul_.run_classic()
                         : matmul_.run(algo, matmul_.context.search_workspace.size());
      });
      // A check cannot see pointers, so an algorithm that passed it can still refuse to start.
      if (status != CUBLAS_STATUS_SUCCESS) return std::nullopt;
      const std::uint64_t fingerprint = matmul_.fingerprint();
      if (attempt.microseconds && fingerprint != attempt.fingerprint)
        attempt.problems.emplace_back(
            "it leaves output unwritten, or its bits change from run to run");
      guards_held = guards_held && matmul_.guards_hold(poison);
      attempt.fingerprint = fingerprint;
      attempt.microseconds = std::min(taken, attempt.microseconds.value_or(taken));
    }
    if (!guards_held) attempt.problems.emplace_back("it writes outside its output");
    return attempt;
  }

  Tensor last_result() override { return matmul_.result(); }

 private:
  Matmul matmul_;
};

}  // namespace

std::unique_ptr<GemmBench> make_cuda_bench(CublasContext& context, const Gemm& gemm) {
  return std::make_unique<CudaBench>(context, gemm);
}

}  // namespace shardiff
