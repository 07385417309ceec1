// Runs each algorithm of one GEMM under guard.
#include <algorithm>
#include <bit>

#include "matmul.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

class CudaBench : public GemmBench {
 public:
  CudaBench(CublasContext& context, const Gemm& gemm) : matmul_(context, gemm) {}

  Candidates enumerate(bool exhaustive) override { return search_algorithms(matmul_, exhaustive); }

  // Two runs on different poison: an element that is never written differs between them. The
  // first also loads the kernel, so the timing comes between the two.
  Attempt attempt(const Algorithm& algorithm, bool timed) override {
    classic_ = parse_algo(algorithm.name).classic;
    algo_ = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.opaque);
    attempt_ = {};
    guards_held_ = true;
    if (!run_on_poison(0x7b)) return attempt_;
    const std::uint64_t first = attempt_.fingerprint;
    if ((timed && !time_a_batch()) || !run_on_poison(0xff)) return attempt_;
    if (attempt_.fingerprint != first)
      attempt_.problems.emplace_back(
          "it leaves output unwritten, or its bits change from run to run");
    if (!guards_held_) attempt_.problems.emplace_back("it writes outside its output");
    return attempt_;
  }

  Tensor last_result() override { return matmul_.result(); }

 private:
  [[nodiscard]] cublasStatus_t launch() {
    if (!classic_) return matmul_.run(algo_, matmul_.context.search_workspace.size());
    if (attempt_.ran_as) return matmul_.run_classic();
    const auto [status, config] = matmul_.run_classic_and_identify();
    attempt_.ran_as = described_algorithm(config, matmul_.problem.out);
    return status;
  }

  // Waits for the launches. If they did not run, the attempt says why.
  bool finishes(const std::function<cublasStatus_t()>& launches) {
    try {
      if (const cublasStatus_t status = launches(); status != CUBLAS_STATUS_SUCCESS) {
        // A check cannot see pointers, so an algorithm that passed it can still refuse to start.
        const bool refused = status == CUBLAS_STATUS_NOT_SUPPORTED ||
                             status == CUBLAS_STATUS_ARCH_MISMATCH ||
                             status == CUBLAS_STATUS_INVALID_VALUE;
        attempt_.end = refused ? Attempt::End::refused : Attempt::End::failed;
        attempt_.reason = matmul_.context.lt.describe(status);
      }
      matmul_.context.device.wait_for_work();
    } catch (const BackendError& error) {
      attempt_.end = Attempt::End::fatal;
      attempt_.reason = error.what();
    }
    return attempt_.end == Attempt::End::ran;
  }

  bool run_on_poison(unsigned char poison) {
    matmul_.prepare(poison, classic_);
    if (!finishes([this] { return launch(); })) return false;
    attempt_.fingerprint = matmul_.fingerprint();
    guards_held_ = guards_held_ && matmul_.guards_hold(poison);
    return true;
  }

  // The timer's events cost as much as a small GEMM, so many launches share them.
  bool time_a_batch() {
    constexpr Index kMultiplyAddsInBatch = Index{1} << 36;
    const MatmulShape& shape = matmul_.shape;
    const Index count =
        std::clamp<Index>(kMultiplyAddsInBatch / shape.m / shape.n / shape.k, 3, 20);
    return finishes([&] {
      cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
      const double taken = matmul_.context.device.microseconds_for([&] {
        for (Index i = 0; i < count && status == CUBLAS_STATUS_SUCCESS; ++i) status = launch();
      });
      attempt_.microseconds = taken / static_cast<double>(count);
      return status;
    });
  }

  Matmul matmul_;
  // Of the attempt in progress.
  bool classic_ = false;
  cublasLtMatmulAlgo_t algo_{};
  Attempt attempt_;
  bool guards_held_ = true;
};

}  // namespace

std::unique_ptr<GemmBench> make_cuda_bench(CublasContext& context, const Gemm& gemm) {
  return std::make_unique<CudaBench>(context, gemm);
}

}  // namespace shardiff
