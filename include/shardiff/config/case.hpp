#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/config/vocabulary.hpp"
#include "shardiff/mesh/mesh.hpp"
#include "shardiff/numeric/tensor.hpp"

namespace shardiff {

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
};

// What each side may do in its own way.
struct KernelOptions {
  GemmOptions gemm;
  bool invariant = false;
  BiasMode bias = BiasMode::fused;
  Index micro_batches = 1;
  std::optional<DType> main_grad;
  bool fuse_accumulation = false;
  std::optional<DType> reduce_dtype;
  ReduceOrder order = ReduceOrder::ring;
  bool overlap = false;
  NormStyle norm = NormStyle::torch;
  ClipStyle clip = ClipStyle::torch;
};

// A fault to plant on the sharded side, with an optional size: wrong-scale=1.001.
struct Injection {
  Cause cause;
  std::optional<double> amount;
};

enum class Holding : std::uint8_t { dim0, dim1, replica, tied };
template <>
inline Strings spellings<Holding>() {
  return {"dim0", "dim1", "replica", "tied"};
}

struct Parameter {
  std::string name;
  Shape shape;
  Holding placement = Holding::replica;
};

// The constants of an operator's formula.
struct Constants {
  double eps = 1e-5;
  double max_norm = 1;
  NormType norm_type = NormType::two;
  double loss_scale = 1;
};

// A cause that is intended, as long as it leaves this many mantissa bits.
struct Allowance {
  Cause cause;
  int fewest_bits = 0;
};
inline constexpr Allowance kAllowTf32{Cause::low_precision_operands, 10};

struct JudgeOptions {
  std::optional<double> rtol;
  std::optional<double> atol;
  FailOn fail_on = FailOn::verdict;
  std::vector<Allowance> allow;
  Index sample = 0;
};

struct LibraryPaths {
  std::string cublas;
  std::string nccl;
  std::string python;
  // In bytes, once that Python's PyTorch has been asked. They are no options.
  std::optional<Index> cublas_workspace{};
  std::optional<Index> cublaslt_workspace{};
};

// One experiment, as plain data. options.cpp says what each field means.
struct Case {
  std::string op;
  std::string label;
  Index tokens = 64;
  Index in = 512;
  Index out = 256;
  Index hidden = 512;
  Index elements = 65536;
  Index ffn = 1024;
  Index vocab = 1024;
  Index ranks = 4;
  std::optional<Index> shard_size;
  std::optional<Index> node_size;
  Index pipeline = 1;
  std::vector<Parameter> parameters;

  DType dtype = DType::bf16;
  std::optional<DType> out_dtype;
  Data data = Data::normal;
  double scale = 1;
  double weight_scale = 1;
  bool unit_gain = false;
  Index seed = 0;
  Index trials = 1;
  std::string inputs;

  bool gather_output = false;
  bool sequence_parallel = false;
  NormSplit split = NormSplit::tokens;
  NormKind block_norm = NormKind::layernorm;
  bool post_norm = false;
  bool pre_divide = true;
  Constants constants;

  std::string backend = "auto";
  Index device = 0;
  Collective collective = Collective::in_process;
  double timeout = 120;
  LibraryPaths libraries;

  KernelOptions unsharded;
  KernelOptions sharded;
  std::optional<Injection> inject;
  JudgeOptions judge;
  RemedySearch remedies = RemedySearch::automatic;

  [[nodiscard]] bool plants(Cause fault) const { return inject && inject->cause == fault; }
  [[nodiscard]] bool simulated() const { return backend.starts_with("sim:"); }
};

}  // namespace shardiff
