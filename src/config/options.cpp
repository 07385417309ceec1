#include "shardiff/config/options.hpp"

#include "shardiff/config/values.hpp"

namespace shardiff {
namespace {

constexpr Limits kSize{1, 1e15};
constexpr Limits kRankCount{1, kMaxRanks};
constexpr Limits kNotNegative{0};
constexpr Limits kMagnitude{0, 1e30};

template <class T>
std::string value_name_of() {
  if constexpr (requires { T{}.has_value(); }) {
    return value_name_of<typename T::value_type>();
  } else if constexpr (std::is_same_v<T, bool>) {
    return "";
  } else if constexpr (std::is_same_v<T, DType>) {
    return "DTYPE";
  } else if constexpr (std::is_enum_v<T>) {
    return joined(spellings<T>(), "|");
  } else if constexpr (std::is_arithmetic_v<T>) {
    return std::is_integral_v<T> ? "N" : "X";
  } else {
    return "TEXT";
  }
}

struct Fields {
  std::string_view group;
  std::vector<Field> list;

  template <class T>
  void add(std::string_view key, T& target, std::string_view help, Limits limits = {}) {
    list.push_back(
        {key, help, group, limits, &target,
         [](const std::string& text, void* out) { parse_value(text, *static_cast<T*>(out)); },
         [](const void* in) { return value_json(*static_cast<const T*>(in)); }, value_name_of<T>});
  }
};

std::vector<OptionInfo> describe_options() {
  Case defaults;
  std::vector<OptionInfo> options;
  for (const bool per_side : {false, true}) {
    for (const auto& field : per_side ? kernel_fields(defaults.sharded) : case_fields(defaults)) {
      const Json value = field.json(field.target);
      options.push_back({std::string(field.key), std::string(field.group), std::string(field.help),
                         field.value_name(), value.is_null() ? "" : setting_text(value), per_side});
    }
  }
  return options;
}

}  // namespace

std::vector<Field> case_fields(Case& c) {
  Fields f;
  f.add("op", c.op, "The operator");
  f.group = "Sizes";
  f.add("tokens", c.tokens, "Rows of the unsharded input", kSize);
  f.add("in", c.in, "Input features of a linear layer", kSize);
  f.add("out", c.out, "Output features of a linear layer", kSize);
  f.add("hidden", c.hidden, "Width of a norm or a block", kSize);
  f.add("elements", c.elements, "Gradient elements in clip and grad-sync", kSize);
  f.add("parameters", c.parameters, "NAME:SHAPE:dim0|dim1|replica|tied,... in place of --elements");
  f.add("ffn", c.ffn, "Inner width of a block", kSize);
  f.add("vocab", c.vocab, "Outputs of a block's head", kSize);
  f.add("ranks", c.ranks, "Ranks on the sharded side", kRankCount);
  f.group = "Inputs";
  f.add("dtype", c.dtype, "fp32, tf32, fp16 or bf16; for linear layers also e4m3 or e5m2");
  f.add("out-dtype", c.out_dtype, "Results of a linear layer (default: --dtype; bf16 for fp8)");
  f.add("data", c.data, "How operands are drawn");
  f.add("scale", c.scale, "Multiplies the input, or the gradients of clip and grad-sync",
        kMagnitude);
  f.add("weight-scale", c.weight_scale,
        "Multiplies linear weights and biases, but not a block's head", kMagnitude);
  f.add("unit-gain", c.unit_gain, "Norm gains are 1 and their biases 0, as in a new model");
  f.add("seed", c.seed, "Gives the same input bits on every machine", {0, 1e15});
  f.add("inputs", c.inputs, "Take the operands from this tensor file");
  f.group = "Sharding";
  f.add("gather-output", c.gather_output, "Gather a column-parallel layer's output");
  f.add("sequence-parallel", c.sequence_parallel,
        "Split a linear layer's replicated activations by tokens");
  f.add("split", c.split, "How a norm is sharded");
  f.add("pipeline", c.pipeline, "Pipeline stages among clip's ranks", kRankCount);
  f.add("shard-size", c.shard_size, "Ranks in a shard group of grad-sync (default: all)",
        kRankCount);
  f.add("node-size", c.node_size, "Ranks in a node, for grad-sync's two-level gather", kRankCount);
  f.add("pre-divide", c.pre_divide, "grad-sync divides by the group size before it sums");
  f.add("block-norm", c.block_norm, "The norm in a block");
  f.add("post-norm", c.post_norm, "A block's norm follows the residual, as in BERT");
  f.group = "Formula";
  f.add("eps", c.constants.eps, "A norm's epsilon", kMagnitude);
  f.add("max-norm", c.constants.max_norm, "The norm that gradients are clipped to", kMagnitude);
  f.add("norm-type", c.constants.norm_type, "The norm that clipping takes");
  f.add("loss-scale", c.constants.loss_scale, "grad-sync communicates gradients times this",
        {1e-30, 1e30});
  f.group = "Backend";
  f.add("backend", c.backend, "auto, cpu, cuda, or sim: and one of v100, a100, ada, h100, b200");
  f.add("device", c.device, "Which GPU", {0, kMaxRanks});
  f.add("cublas", c.libraries.cublas,
        "Load this libcublas or libcublasLt, or those in this folder");
  f.add("nccl", c.libraries.nccl, "Load this libnccl, or the one in this folder");
  f.add("from-python", c.libraries.python,
        "Use the cuBLAS, NCCL and workspace sizes of this Python's PyTorch");
  f.group = "Processes";
  f.add("collective", c.collective, "All ranks in this process, or a process each");
  f.add("timeout", c.timeout,
        "Seconds to wait for another rank; in algos, where it is 10, for one algorithm",
        {0.1, 1e6});
  f.group = "Judgement";
  f.add("rtol", c.judge.rtol, "With --atol: the tolerance to test (default: assert_close's)",
        kNotNegative);
  f.add("atol", c.judge.atol, "With --rtol", kNotNegative);
  f.add("fail-on", c.judge.fail_on, "What makes the exit status 1");
  f.add("allow", c.judge.allow, "Accept these causes as intended, such as tf32");
  f.add("sample", c.judge.sample,
        "Judge about N random elements of each tensor against fp64; 0 for all", kNotNegative);
  f.group = "Study";
  f.add("trials", c.trials, "Run N seeds, and say how often the tolerance fails", {1, 1e7});
  f.add("inject", c.inject, "Plant this fault on the sharded side, such as wrong-scale=1.001");
  f.add("remedies", c.remedies,
        "Try settings that might make the bits equal; auto skips large cases");
  f.add("label", c.label, "A name for this case in tables");
  return f.list;
}

std::vector<Field> kernel_fields(KernelOptions& k) {
  Fields f;
  f.group = "GEMM";
  f.add("bias", k.bias, "Where a linear layer adds its bias");
  f.add("tf32", k.gemm.tf32, "fp32 GEMMs round their operands to TF32");
  f.add("accumulate", k.gemm.schedule.accumulate, "A GEMM's accumulator: fp32, fp16 or bf16");
  f.add("algo", k.gemm.algo, "Pin an algorithm that algos lists; PASS@ALGO;... pins one a pass");
  f.add("reduced-precision-reduction", k.gemm.reduced_precision_reduction,
        "cuda: split-K may add in 16 bits");
  f.add("allow-split-k", k.gemm.allow_split_k, "cuda: cuBLASLt may split k");
  f.add("prefer-cublaslt", k.gemm.prefer_cublaslt, "cuda: GEMMs without a bias use cuBLASLt too");
  f.group = "Kernels";
  f.add("split-k", k.gemm.schedule.split_k, "cpu, sim: cut k into N slices", {1, 65536});
  f.add("split-grain", k.gemm.schedule.grain, "Slices are multiples of N", kSize);
  f.add("split-scheme", k.gemm.schedule.scheme, "The type in which slices are kept and added");
  f.add("remainder", k.gemm.schedule.remainder, "sim: where a slice's short k-block goes");
  f.add("k-block", k.gemm.schedule.k_block, "sim: the k-block, for --remainder first", kSize);
  f.add("promote-every", k.gemm.schedule.promote_every,
        "sim: add into an fp32 total every N products", {0, 1e15});
  f.add("invariant", k.invariant, "One fixed summation tree, the same at 1, 2, 4 and 8 ranks");
  f.add("micro-batches", k.micro_batches, "Accumulate gradients over N steps", {1, 65536});
  f.add("main-grad", k.main_grad, "The type that gradients accumulate in (default: the results')");
  f.add("fuse-accumulation", k.fuse_accumulation, "The GEMM adds straight into the main gradient");
  f.add("reduce-dtype", k.reduce_dtype, "The type that ranks sum in (default: the results')");
  f.add("order", k.order, "The order of sums across ranks in one process");
  f.add("overlap", k.overlap, "Reduce the input gradient during the weight-gradient GEMM");
  f.add("norm", k.norm, "Whose norm arithmetic");
  f.add("clip", k.clip, "Whose clipping arithmetic");
  return f.list;
}

const std::vector<OptionInfo>& option_list() {
  static const auto options = describe_options();
  return options;
}

}  // namespace shardiff
