#include "shardiff/backend/cuda/cublas_log.hpp"

#include "../support.hpp"
#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/schedule.hpp"

namespace shardiff {

TEST_CASE("a trace line gives the shape, the settings and the algorithm") {
  const auto gemm =
      parse_trace_message("cublasLtHSHMatmul",
                          "A=0X1 Adesc=[type=R_16F rows=96 cols=40 ld=96] Bdesc=[type=R_16F "
                          "rows=24 cols=40 ld=24] Ddesc=[type=R_16F rows=96 cols=24 ld=96] "
                          "computeDesc=[computeType=COMPUTE_32F transb=OP_T novel=1] "
                          "algo=[algoId=23 tile=MATMUL_TILE_32x32 stages=MATMUL_STAGES_64x1 "
                          "reductionScheme=REDUCTION_SCHEME_INPLACE numSplitsK=4] beta=?");
  const LoggedGemm read = gemm.value_or(LoggedGemm{});
  CHECK(read.problem() == "NT 24x96x40 fp16 beta=? novel=1");
  CHECK(algo_text(read.algo) == "classic,id=23,tile=32x32,stages=64x1,split-k=4,scheme=in-place");
  CHECK(algo_text(parse_algo(algo_text(read.algo))) == algo_text(read.algo));
  CHECK(described_algorithm(read.algo, DType::fp16).narrow_partials);
  CHECK(!parse_trace_message("cublasLtMatmul", "Adesc=[type=R_16F rows="));
}

TEST_CASE("only measured algorithms get a schedule") {
  const auto schedule = [](const std::string& algo, const std::string& gpu, Index k) {
    const auto known = known_schedule(algo, gpu, DType::bf16, k);
    return known ? schedule_text(*known) : "unknown";
  };
  CHECK(schedule("id=12", "h100", 1) == "serial");
  CHECK(schedule("id=12,stages=32x1", "h100", 64) == "unknown");
  CHECK(schedule("id=66,stages=64xAUTO,split-k=3,scheme=compute-type", "h100", 4096) ==
        "split-k=3");
  CHECK(schedule("id=23,stages=32x2,split-k=2,scheme=in-place", "h100", 2050) ==
        "split-k=2,split-grain=8,split-scheme=in-place,remainder=first,k-block=32");
  CHECK(schedule("id=66,stages=64xAUTO,scheduling=1", "h100", 64) == "unknown");
  CHECK(schedule("id=41,stages=64x3", "h100", 64) == "unknown");
  CHECK(schedule("id=21,stages=64x3", "a100", 64) == "unknown");
}

}  // namespace shardiff
