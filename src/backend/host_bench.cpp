#include "host_bench.hpp"

#include <algorithm>
#include <chrono>

#include "shardiff/numeric/hash.hpp"

namespace shardiff {
namespace {

class HostBench : public GemmBench {
 public:
  HostBench(Backend& backend, Gemm gemm, bool timed, std::function<Candidates(bool)> enumerate)
      : backend_(backend),
        gemm_(std::move(gemm)),
        timed_(timed),
        enumerate_(std::move(enumerate)) {}

  Candidates enumerate(bool exhaustive) override { return enumerate_(exhaustive); }

  Attempt attempt(const Algorithm& algorithm, bool /*timed*/) override {
    gemm_.options.algo = algorithm.name;
    Attempt attempt;
    for (int run = 0; run < (timed_ ? 2 : 1); ++run) {
      const auto start = std::chrono::steady_clock::now();
      result_ = backend_.gemm(gemm_).values;
      const double taken =
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
              .count();
      if (timed_) attempt.microseconds = std::min(taken, attempt.microseconds.value_or(taken));
      const auto fingerprint = hash_bytes(result_.data().get(), result_.byte_count());
      if (run > 0 && fingerprint != attempt.fingerprint)
        attempt.problems.emplace_back("its bits change from run to run");
      attempt.fingerprint = fingerprint;
    }
    return attempt;
  }

  Tensor last_result() override { return result_; }

 private:
  Backend& backend_;
  Gemm gemm_;
  bool timed_;
  std::function<Candidates(bool)> enumerate_;
  Tensor result_;
};

}  // namespace

std::unique_ptr<GemmBench> host_bench(Backend& backend, const Gemm& gemm, bool timed,
                                      std::function<Candidates(bool)> enumerate) {
  return std::make_unique<HostBench>(backend, gemm, timed, std::move(enumerate));
}

}  // namespace shardiff
