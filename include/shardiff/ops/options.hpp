#pragma once

#include "shardiff/collective/group.hpp"
#include "shardiff/config/case.hpp"
#include "shardiff/config/causes.hpp"

// The options that belong to no one operator.
namespace shardiff {

enum class Data : std::uint8_t { normal, uniform, xavier, outliers, constant, integers };
template <>
inline Strings spellings<Data>() {
  return {"normal", "uniform", "xavier", "outliers", "constant", "integers"};
}

enum class RemedySearch : std::uint8_t { automatic, always, never };
template <>
inline Strings spellings<RemedySearch>() {
  return {"auto", "always", "never"};
}

// A fault to plant on the sharded side, with an optional size: wrong-scale=1.001.
struct Injection {
  Cause cause;
  std::optional<double> amount;
};

void parse_value(const std::string& text, Injection& out);
[[nodiscard]] Json value_json(const Injection& value);

inline constexpr Limits kRankLimits{1, kMaxRanks};

// Those of every run.
inline const Option<std::string> kOp{"op", Topic::none, "", "The operator"};
inline const Option<Index> kRanks{"ranks", Topic::sizes, 4, "Ranks on the sharded side",
                                  kRankLimits};
inline const Option<DType> kDtype{"dtype", Topic::inputs, DType::bf16,
                                  "fp32, tf32, fp16 or bf16; for linear layers also e4m3 or e5m2"};
inline const Option<Data> kData{"data", Topic::inputs, Data::normal, "How operands are drawn"};
inline const Option<double> kScale{"scale", Topic::inputs, 1,
                                   "Multiplies the input, or the gradients of clip and grad-sync",
                                   kMagnitudeLimits};
inline const Option<Index> kSeed{
    "seed", Topic::inputs, 0, "Gives the same input bits on every machine", {0, 1e15}};
inline const Option<std::string> kInputs{"inputs", Topic::inputs, "",
                                         "Take the operands from this tensor file"};
inline const Option<Collective> kCollective{"collective", Topic::processes, Collective::in_process,
                                            "All ranks in this process, or a process each"};
inline const Option<Index> kTrials{
    "trials", Topic::study, 1, "Run N seeds, and say how often the tolerance fails", {1, 1e7}};
inline const Option<std::optional<Injection>> kInject{
    "inject", Topic::study, {}, "Plant this fault on the sharded side, such as wrong-scale=1.001"};
inline const Option<RemedySearch> kRemedies{
    "remedies", Topic::study, RemedySearch::automatic,
    "Try settings that might make the bits equal; auto skips large cases"};
inline const Option<std::string> kLabel{"label", Topic::study, "",
                                        "A name for this case in tables"};
[[nodiscard]] Options run_options();

// Those of several operators, each of which lists the ones that it reads.
inline const Option<Index> kTokens{"tokens", Topic::sizes, 64, "Rows of the unsharded input",
                                   kSizeLimits};
inline const Option<Index> kElements{"elements", Topic::sizes, 65536,
                                     "Elements of the gradients or the buffer that the ranks hold",
                                     kSizeLimits};
inline const Option<std::optional<DType>> kOutDtype{
    "out-dtype", Topic::inputs, {}, "Results of a linear layer (default: --dtype; bf16 for fp8)"};
inline const Option<bool> kInvariant{
    "invariant", Topic::kernels, false,
    "Linear layers add in one fixed order, the same at 1, 2, 4 and 8 ranks"};
inline const Option<Index> kMicroBatches{
    "micro-batches", Topic::kernels, 1, "Accumulate gradients over N steps", {1, 65536}};
inline const Option<std::optional<DType>> kMainGrad{
    "main-grad",
    Topic::kernels,
    {},
    "The type that gradients accumulate in (default: the results')"};
inline const Option<std::optional<DType>> kReduceDtype{
    "reduce-dtype", Topic::kernels, {}, "The type that ranks sum in (default: the results')"};
inline const Option<ReduceOrder> kOrder{"order", Topic::kernels, ReduceOrder::ring,
                                        "The order of sums across ranks in one process"};
// Those that Execution::sum_over_ranks reads.
[[nodiscard]] Options sum_options();

[[nodiscard]] bool plants(const Case& config, Cause fault);
[[nodiscard]] DType result_dtype(const Case& config);

}  // namespace shardiff
