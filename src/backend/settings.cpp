#include "shardiff/backend/settings.hpp"

namespace shardiff {
namespace {

const Option<std::string> kCublasPath{
    "cublas", Topic::backend, "", "Load this libcublas or libcublasLt, or those in this folder"};
const Option<std::string> kNcclPath{"nccl", Topic::backend, "",
                                    "Load this libnccl, or the one in this folder"};
const Option<std::string> kPythonPath{
    "from-python", Topic::backend, "",
    "Use the cuBLAS, NCCL and workspace sizes of this Python's PyTorch"};
const Option<double> kTimeout{
    "timeout",
    Topic::processes,
    BackendSettings{}.timeout,
    "Seconds to wait for another rank. In algos, for one algorithm, and 10 by default",
    {0.1, 1e6}};

const Option<std::string> kAlgo{
    "algo", Topic::gemm, "",
    "Use this algorithm, as algos lists it. PASS@ALGO;... sets one for each pass"};
const Option<bool> kReducedPrecisionReduction{
    "reduced-precision-reduction", Topic::gemm, true,
    "cuda: the partial sums of split-K may be added in 16 bits"};
const Option<bool> kAllowSplitK{"allow-split-k", Topic::gemm, true,
                                "cuda: cuBLASLt may cut each sum into slices (split-K)"};
const Option<bool> kPreferCublasLt{"prefer-cublaslt", Topic::gemm, false,
                                   "cuda: GEMMs without a bias use cuBLASLt too"};

const Option<std::optional<Index>> kSmCount{
    "sm-count",
    Topic::gemm,
    std::nullopt,
    "cuda: choose algorithms for N multiprocessors, as when communication or MPS takes the rest",
    {0, 65536}};

const Option<Index> kSplitK{"split-k",
                            Topic::kernels,
                            Schedule{}.split_k,
                            "cpu, sim: cut each sum into N slices",
                            {1, 65536}};
const Option<Index> kSplitGrain{"split-grain", Topic::kernels, Schedule{}.grain,
                                "Each slice has a multiple of N terms", kSizeLimits};
const Option<SplitScheme> kSplitScheme{"split-scheme", Topic::kernels, Schedule{}.scheme,
                                       "The type in which slices are kept and added"};
const Option<Remainder> kRemainder{
    "remainder", Topic::kernels, Schedule{}.remainder,
    "sim: whether a slice's incomplete block of terms is added first or last"};
const Option<Index> kKBlock{"k-block", Topic::kernels, Schedule{}.k_block,
                            "sim: terms in a block, for --remainder first", kSizeLimits};
const Option<Index> kPromoteEvery{
    "promote-every", Topic::kernels, 0, "sim: add into an fp32 total every N products", {0, 1e15}};

}  // namespace

Options backend_options() {
  return {&kBackend, &kDevice, &kCublasPath, &kNcclPath, &kPythonPath, &kTimeout};
}

Options gemm_options() {
  return {&kTf32,        &kAccumulate,     &kAlgo,      &kReducedPrecisionReduction,
          &kAllowSplitK, &kPreferCublasLt, &kSmCount,   &kSplitK,
          &kSplitGrain,  &kSplitScheme,    &kRemainder, &kKBlock,
          &kPromoteEvery};
}

Options options_ignored_by(const std::string& backend) {
  const Options on_gpu{
      &kDevice,      &kCublasPath,     &kNcclPath, &kPythonPath, &kReducedPrecisionReduction,
      &kAllowSplitK, &kPreferCublasLt, &kSmCount};
  const Options simulated{&kRemainder, &kKBlock, &kPromoteEvery};
  if (backend == "cuda") return merged({{&kSplitK, &kSplitGrain, &kSplitScheme}, simulated});
  return backend == "cpu" ? merged({on_gpu, simulated}) : on_gpu;
}

BackendSettings backend_settings(const Case& config) {
  return {config[kBackend],
          config[kDevice],
          {config[kCublasPath], config[kNcclPath], config[kPythonPath]},
          config[kTimeout]};
}

GemmOptions gemm_settings(const Case& config, RunSide side) {
  return {.schedule = {.split_k = config.on(side, kSplitK),
                       .grain = config.on(side, kSplitGrain),
                       .remainder = config.on(side, kRemainder),
                       .k_block = config.on(side, kKBlock),
                       .scheme = config.on(side, kSplitScheme),
                       .accumulate = config.on(side, kAccumulate),
                       .promote_every = config.on(side, kPromoteEvery)},
          .algo = config.on(side, kAlgo),
          .tf32 = config.on(side, kTf32),
          .reduced_precision_reduction = config.on(side, kReducedPrecisionReduction),
          .allow_split_k = config.on(side, kAllowSplitK),
          .prefer_cublaslt = config.on(side, kPreferCublasLt),
          .sm_count = config.on(side, kSmCount).value_or(0)};
}

}  // namespace shardiff
