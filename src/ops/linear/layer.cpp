#include "layer.hpp"

#include <algorithm>
#include <cmath>
#include <future>

#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/config/settings.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// The invariant schedule always cuts a sharded k into this many leaves, and adds them pairwise.
constexpr Index kInvariantLeaves = 8;

}  // namespace

LinearLayer::LinearLayer(Execution& run, Form form, Index tokens, const Tensor& weight,
                         const std::optional<Tensor>& bias)
    : run_(run),
      form_(form),
      tokens_(tokens),
      out_features_(weight.rows()),
      out_(result_dtype(run.config)) {
  const int dim = form.row_parallel ? 1 : 0;
  const Tensor loaded = run.loaded_weight(weight);
  weight_ = run.each_rank([&](Index, Index rank) {
    // A misplaced shard is cut to the size of the right one, as copying into a buffer would.
    const Range own = chunk(weight.extent(dim), run.ranks(), rank);
    const Range held = chunk(weight.extent(dim), run.ranks(), run.shard_held_by(rank));
    return slice(loaded, dim, {std::min(held.begin, weight.extent(dim) - own.size), own.size});
  });
  if (bias) bias_ = form.row_parallel ? run.replicate(*bias) : run.shard(*bias, 0);
  store(tensors, "weight", weight_);
  store(tensors, "bias", bias_);
}

Tensor LinearLayer::multiply(Gemm gemm) const {
  const DType dtype = run_[kDtype];
  gemm.options = gemm_settings(run_.config, run_.side);
  gemm.options.tf32 = gemm.options.tf32 || dtype == DType::tf32;
  if (dtype == DType::fp32) {
    gemm.options.tf32 = gemm.options.tf32 || run_.injects(Cause::low_precision_operands);
  } else {
    gemm.a = run_.kernel_operand(gemm.a);
    gemm.b = run_.kernel_operand(gemm.b);
  }
  if (run_.injects(Cause::low_precision_accumulation))
    gemm.options.schedule.accumulate = dtype == DType::bf16 ? DType::bf16 : DType::fp16;
  return run_.multiply(gemm);
}

PerRank LinearLayer::sum_over_ranks(PerRank parts, bool scatter) const {
  const auto wire = run_.injects(Cause::out_of_range) ? std::optional(DType::fp16) : std::nullopt;
  return run_.sum_over_ranks(std::move(parts), scatter, wire);
}

Tensor LinearLayer::product(const Gemm& gemm, bool k_is_sharded) const {
  if (!k_is_sharded || !run_[kInvariant]) return multiply(gemm);
  std::vector<Tensor> leaves;
  for (const Range range : chunks(gemm.k(), kInvariantLeaves / run_.ranks())) {
    Gemm leaf = gemm.along_k(range);
    leaf.out = DType::fp32;
    leaves.push_back(multiply(leaf));
  }
  return pairwise_sum(leaves);
}

Tensor LinearLayer::local_output(Index slot, Index rank, bool with_bias) const {
  const bool partial = form_.row_parallel && run_.ranks() > 1;
  // A reduction in fp32 takes the accumulator's value, not one that was rounded on the way.
  Gemm gemm{Pass::forward, input_[slot], weight_[slot],
            partial && run_[kReduceDtype] == DType::fp32 ? DType::fp32 : out_};
  if (!with_bias || (partial && rank > 0 && !run_.injects(Cause::bias_per_rank)))
    return product(gemm, form_.row_parallel);
  if (run_[kBias] == BiasMode::separate || (run_[kInvariant] && form_.row_parallel)) {
    const Tensor bare = product(gemm, form_.row_parallel);
    return added(bare, bias_[slot], bare.dtype());
  }
  gemm.bias = bias_[slot];
  return product(gemm, form_.row_parallel);
}

PerRank LinearLayer::forward(const PerRank& input) {
  store(tensors, "input", input);
  input_ = form_.sequence_parallel && !form_.row_parallel
               ? gather_along(run_.group, input, 0, tokens_)
               : input;
  const bool summed_later = form_.row_parallel && (run_.ranks() > 1 || run_[kInvariant]);
  const bool bias_before_sum =
      (run_[kBias] == BiasMode::rank0 && !run_[kInvariant]) || run_.injects(Cause::bias_per_rank);
  const bool bias_afterwards = !bias_.empty() && summed_later && !bias_before_sum;
  PerRank output = run_.each_rank([&](Index slot, Index rank) {
    return local_output(slot, rank, !bias_.empty() && !bias_afterwards);
  });
  if (form_.row_parallel) {
    output = sum_over_ranks(output, form_.sequence_parallel);
    const bool shared = !form_.sequence_parallel && !run_.injects(Cause::missing_reduction);
    for (std::size_t slot = 0; bias_afterwards && slot < output.size(); ++slot) {
      output[slot] = shared && slot > 0 ? output.front() : added(output[slot], bias_[slot], out_);
    }
    output = run_.delivered(converted(output, out_));
  } else if (form_.gather_output) {
    output = gather_along(run_.group, output, 1, out_features_);
  }
  store(tensors, "output", output);
  return output;
}

Tensor LinearLayer::weight_gradient(const Tensor& dy, const Tensor& x) const {
  const DType main = run_[kMainGrad].value_or(out_);
  const bool fused = run_[kFuseAccumulation];
  std::optional<Tensor> total;
  for (const Range batch : chunks(dy.rows(), run_[kMicroBatches])) {
    if (batch.size == 0) break;
    Gemm gemm{Pass::grad_weight, slice(dy, 0, batch), slice(x, 0, batch), fused ? main : out_};
    if (fused) gemm.addend = total;
    const Tensor step = multiply(gemm);
    total = total && !fused ? added(*total, step, main) : converted(step, main).in_memory();
  }
  return total.value_or(filled(main, {dy.cols(), x.cols()}, 0));
}

Tensor LinearLayer::bias_gradient(const Tensor& dy) const {
  const DType main = run_[kMainGrad].value_or(out_);
  Tensor total = filled(main, {dy.cols()}, 0);
  for (const Range batch : chunks(dy.rows(), run_[kMicroBatches])) {
    if (batch.size > 0)
      total = added(total, converted(run_.column_sums(slice(dy, 0, batch)), out_), main);
  }
  return total;
}

PerRank LinearLayer::backward(const PerRank& grad_output) {
  store(tensors, "grad_output", grad_output);
  const bool tokens_split = form_.row_parallel && form_.sequence_parallel;
  PerRank dy = tokens_split ? gather_along(run_.group, grad_output, 0, tokens_) : grad_output;
  if (form_.gather_output)
    dy = run_.each_rank([&](Index slot, Index) { return run_.shard(dy[slot], 1)[slot]; });

  const bool partial = !form_.row_parallel && run_.ranks() > 1;
  const DType partial_dtype = partial && run_[kReduceDtype] == DType::fp32 ? DType::fp32 : out_;
  PerRank local = run_.each_rank([&](Index slot, Index) {
    return product({Pass::grad_input, dy[slot], weight_[slot], partial_dtype}, !form_.row_parallel);
  });
  auto reduction = std::async(run_[kOverlap] ? std::launch::async : std::launch::deferred, [&] {
    if (form_.row_parallel) return local;
    return run_.delivered(
        converted(sum_over_ranks(std::move(local), form_.sequence_parallel), out_));
  });
  store(tensors, "grad_weight",
        run_.each_rank([&](Index slot, Index) { return weight_gradient(dy[slot], input_[slot]); }));
  PerRank grad_input = reduction.get();
  store(tensors, "grad_input", grad_input);

  if (bias_.empty()) return grad_input;
  const PerRank sums = run_.each_rank([&](Index slot, Index) {
    return bias_gradient(tokens_split ? grad_output[slot] : dy[slot]);
  });
  store(tensors, "grad_bias",
        tokens_split ? converted(sum_over_ranks(sums, false), sums.front().dtype()) : sums);
  return grad_input;
}

std::vector<Operand> linear_parameters(const Case& config, const std::string& prefix, Index out,
                                       Index in, double scale) {
  // With integer data, about 48 terms of the longest sum are non-zero, so even bf16 holds it
  // exactly.
  const double density = std::sqrt(48 / static_cast<double>(std::max(in, out)));
  std::vector<Operand> operands{
      {prefix + "weight", {out, in}, Operand::Kind::weight, config[kDtype], scale, 0, density}};
  if (config[kBias] != BiasMode::none) {
    const DType dtype = is_fp8(config[kDtype]) ? DType::bf16 : config[kDtype];
    operands.push_back({.name = prefix + "bias",
                        .shape = {out},
                        .kind = Operand::Kind::offset,
                        .dtype = dtype,
                        .deviation = scale / 2,
                        .optional = true});
  }
  return operands;
}

void validate_linear_layer(const Case& config, Index sharded_length) {
  if ((config.on(RunSide::unsharded, kBias) == BiasMode::none) != (config[kBias] == BiasMode::none))
    throw InputError(
        "--bias none on one side only would compare two different layers: set it for both");
  if (!config[kInvariant] && !config.on(RunSide::unsharded, kInvariant)) return;
  if (sharded_length % kInvariantLeaves != 0 ||
      (config[kInvariant] && kInvariantLeaves % config[kRanks] != 0)) {
    throw InputError(
        "--invariant needs 1, 2, 4 or 8 ranks and a sharded size that is a multiple of 8, not {} "
        "and {}",
        config[kRanks], sharded_length);
  }
}

SideHints linear_hints(const Execution& run, const TensorMap& /*tensors*/) {
  SideHints hints{.casts_elsewhere = run[kBias] != run.config.on(RunSide::unsharded, kBias)};
  for (const auto& gemm : run.gemms) {
    const std::string prefix = gemm.layer.empty() ? "" : gemm.layer + '.';
    const std::string tensor = prefix + result_of(gemm.pass);
    if (gemm.algorithm.narrow_partials) hints.roundings[tensor] = gemm.algorithm.splits;
    if (run[kAccumulate] != DType::fp32) hints.narrow_accumulator[tensor] = run[kAccumulate];
    if (gemm.pass != Pass::grad_weight || run[kMicroBatches] == 1) continue;
    hints.roundings[tensor] =
        (gemm.algorithm.narrow_partials ? gemm.algorithm.splits : 0) + run[kMicroBatches];
    hints.roundings[prefix + "grad_bias"] = run[kMicroBatches];
  }
  return hints;
}

std::vector<Json> linear_remedies(const Case& config) {
  Json steady = Json::object();  // GEMMs whose order of additions does not follow their shape
  if (config[kBackend] == "cpu") steady = {{"algo", kOrderedAlgorithm}};
  if (config[kBackend] == "cuda") steady = {{"allow-split-k", false}};
  const Json invariant = {{"invariant", true}};
  return {steady, invariant, overlaid(invariant, steady)};
}

}  // namespace shardiff
