#pragma once

#include <array>
#include <optional>
#include <string>

#include "shardiff/config/case.hpp"
#include "shardiff/mesh/mesh.hpp"

namespace shardiff {

// How the partial results of a split-K GEMM are added. The first three are cuBLASLt's.
enum class SplitScheme : std::uint8_t { compute_type, output_type, in_place };
template <>
inline Strings spellings<SplitScheme>() {
  return {"compute-type", "output-type", "in-place"};
}

enum class Remainder : std::uint8_t { last, first };
template <>
inline Strings spellings<Remainder>() {
  return {"last", "first"};
}

// The order and precision of the additions along a GEMM's k.
struct Schedule {
  Index split_k = 1;
  Index grain = 64;  // slices are multiples of this
  Remainder remainder = Remainder::last;
  Index k_block = 64;  // with Remainder::first, each slice starts with its length modulo this
  SplitScheme scheme = SplitScheme::compute_type;
  DType accumulate = DType::fp32;
  Index promote_every = 0;  // products between additions into a separate fp32 total; 0 for never
  bool operator==(const Schedule&) const = default;
};

struct GemmOptions {
  Schedule schedule;
  std::string algo;
  bool tf32 = false;
  // PyTorch's switches for cuBLAS.
  bool reduced_precision_reduction = true;
  bool allow_split_k = true;
  bool prefer_cublaslt = false;
  Index sm_count = 0;  // the multiprocessors that cuBLAS is to plan for; 0 for all
};

struct LibraryPaths {
  std::string cublas;
  std::string nccl;
  std::string python;
  // In bytes, once that Python's PyTorch has been asked. They are no options.
  std::optional<Index> cublas_workspace{};
  std::optional<Index> cublaslt_workspace{};
};

struct BackendSettings {
  std::string name = "auto";
  Index device = 0;
  LibraryPaths libraries{};
  double timeout = 120;  // for another process, in seconds

  [[nodiscard]] bool simulated() const { return name.starts_with("sim:"); }
};

// These name files to load or run, so only the command line may give them.
inline constexpr std::array kLibraryKeys{"cublas", "nccl", "from-python"};

inline const Option<std::string> kBackend{
    "backend", Topic::backend, "auto",
    "auto, cpu, cuda, or sim: and one of v100, a100, ada, h100, b200"};
inline const Option<Index> kDevice{"device", Topic::backend, 0, "Which GPU", {0, kMaxRanks}};
inline const Option<bool> kTf32{"tf32", Topic::gemm, false,
                                "fp32 GEMMs round their operands to TF32"};
inline const Option<DType> kAccumulate{"accumulate", Topic::gemm, DType::fp32,
                                       "A GEMM's accumulator: fp32, fp16 or bf16"};

// Those that choose a backend and its libraries, and those that steer its GEMMs.
[[nodiscard]] Options backend_options();
[[nodiscard]] Options gemm_options();
// Of both kinds, those that only other backends than this one read.
[[nodiscard]] Options options_ignored_by(const std::string& backend);

[[nodiscard]] BackendSettings backend_settings(const Case& config);
[[nodiscard]] GemmOptions gemm_settings(const Case& config, RunSide side);

}  // namespace shardiff
