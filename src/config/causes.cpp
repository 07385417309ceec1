#include "shardiff/config/causes.hpp"

#include <array>

namespace shardiff {
namespace {

struct CauseRow {
  Cause cause;
  std::string_view name;
  Verdict verdict;
  std::string_view remedy{};
};

constexpr std::array kCauses{
    CauseRow{Cause::gemm_algorithm, "gemm-algorithm", Verdict::rounding},
    CauseRow{Cause::split_sum, "split-sum", Verdict::rounding},
    CauseRow{Cause::reduction_order, "reduction-order", Verdict::rounding},
    CauseRow{Cause::cast_placement, "cast-placement", Verdict::rounding},
    CauseRow{Cause::narrow_partials, "narrow-partials", Verdict::rounding,
             "To keep split-K's partial sums in fp32, set "
             "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False, or its "
             "fp16 twin. Accumulate micro-batches in an fp32 gradient."},
    CauseRow{Cause::inherited, "inherited", Verdict::rounding},
    CauseRow{Cause::low_precision_operands, "low-precision-operands", Verdict::precision_loss,
             "Keep the operands in their dtype: for TF32, set "
             "torch.backends.cuda.matmul.allow_tf32 = False. If it is intended, pass --allow tf32 "
             "for TF32, or --allow low-precision-operands for a narrower dtype."},
    CauseRow{Cause::low_precision_accumulation, "low-precision-accumulation",
             Verdict::precision_loss,
             "Accumulate in fp32, as in x.float().square().sum(). On a CPU, PyTorch's layer_norm "
             "needs fp32 operands for that. An fp16 GEMM needs allow_fp16_accumulation off."},
    CauseRow{Cause::low_precision_reduction, "low-precision-reduction", Verdict::precision_loss,
             "Sum across ranks in the result's dtype or a wider one. Check the communication "
             "dtype, such as FSDP's reduce_dtype, and any hook that compresses gradients."},
    CauseRow{Cause::out_of_range, "out-of-range", Verdict::overflow,
             "Compute that step in fp32 or bf16, or scale its operands down. A loss scale may be "
             "too high, or an epsilon too small."},
    CauseRow{Cause::missing_reduction, "missing-reduction", Verdict::defect,
             "All-reduce it over every rank that holds a part of the sum, and wait for that before "
             "using it."},
    CauseRow{Cause::wrong_scale, "wrong-scale", Verdict::defect,
             "Look for a mean where a sum belongs or the reverse, a second all-reduce, or a scale "
             "that is applied on one side only."},
    CauseRow{Cause::bias_per_rank, "bias-per-rank", Verdict::defect,
             "Add the bias once: after the all-reduce, or on one rank only."},
    CauseRow{Cause::shard_order, "shard-order", Verdict::defect,
             "Give rank r chunk r, and gather in rank order. Check the group's rank list and any "
             "fused or two-level layout."},
    CauseRow{Cause::duplicate_shard, "duplicate-shard", Verdict::defect,
             "Check the index with which each rank loads or gathers its shard."},
    CauseRow{Cause::aliased_weight, "aliased-weight", Verdict::defect,
             "Two parameters share one buffer. Check weight tying, and any cache of loaded or "
             "offloaded weights that is keyed by address."},
    CauseRow{Cause::local_statistics, "local-statistics", Verdict::defect,
             "All-reduce each row's statistics before normalising, or split the norm by tokens."},
    CauseRow{Cause::wrong_epsilon, "wrong-epsilon", Verdict::defect,
             "Use the same epsilon on both sides. If the fitted one is intended, give it with "
             "--eps."},
    CauseRow{Cause::double_count, "double-count", Verdict::defect,
             "Count each replicated, tied or data-parallel copy on one rank only, or sum over the "
             "shard group alone."},
    CauseRow{Cause::dropped_terms, "dropped-terms", Verdict::defect,
             "Check the kernel's handling of a last, partial tile or split-K slice, and any mask, "
             "padding or micro-batch that leaves terms out. On a GPU, shardiff algos tests each "
             "algorithm at this shape."},
    CauseRow{Cause::replicas_disagree, "replicas-disagree", Verdict::defect,
             "Replicas must hold the same bits: broadcast it, or all-reduce it in place of "
             "computing it on each rank."},
    CauseRow{Cause::inputs_differ, "inputs-differ", Verdict::defect,
             "Give both sides the same operands: check seeds, checkpoint loading and optimizer "
             "steps before this layer."},
    CauseRow{Cause::token_weights, "token-weights", Verdict::defect,
             "Divide each micro-batch's summed loss by the number of tokens in the whole batch, "
             "over all ranks. A mean of each one's mean is only right if they have equally many."},
    CauseRow{Cause::wrong_update, "wrong-update", Verdict::defect,
             "Give every rank's optimizer the same settings, schedule and state, and copy each "
             "updated shard back to all ranks that hold the parameter."},
    CauseRow{Cause::near_tie, "near-tie", Verdict::rounding},
    CauseRow{Cause::wrong_positions, "wrong-positions", Verdict::defect,
             "Give each rank its tokens' positions in the whole sequence, for queries and keys "
             "alike. In decoding, a new token's position is the number of tokens before it."},
    CauseRow{
        Cause::wrong_mask, "wrong-mask", Verdict::defect,
        "Build the mask from the tokens' positions in the whole sequence, and hide padding "
        "and other documents. If a kernel gets fewer queries than keys, is_causal=True lines up "
        "the first ones, not the last."},
    CauseRow{Cause::head_mapping, "head-mapping", Verdict::defect,
             "Give query head h the keys and values of head h // (query heads per key head): use "
             "repeat_interleave, not repeat, and shard all three by the same groups."},
    CauseRow{Cause::padding, "padding", Verdict::defect,
             "Cut the padding off when converting, or give both sides the same vocabulary size."},
    CauseRow{Cause::missing_wait, "missing-wait", Verdict::defect,
             "Call wait() on the collective's handle before that line, or give each collective a "
             "buffer of its own."},
    CauseRow{Cause::duplicate_data, "duplicate-data", Verdict::defect,
             "Give each data-parallel rank its own samples, as DistributedSampler does."},
    CauseRow{Cause::nondeterministic, "nondeterministic", Verdict::rounding,
             "Fix the order of its terms. For PyTorch's kernels, call "
             "torch.use_deterministic_algorithms(True)."},
    CauseRow{Cause::miscompiled, "miscompiled", Verdict::defect,
             "Run that code eagerly. To find the stage that is wrong, try torch.compile's "
             "backend=\"eager\" and then \"aot_eager\", with any pass of your own left out."},
    CauseRow{Cause::wrong_temperature, "wrong-temperature", Verdict::defect,
             "Divide the logits by the same temperature on both sides, before the "
             "log-probabilities are taken."},
    CauseRow{Cause::truncated_distribution, "truncated-distribution", Verdict::defect,
             "Take the log-probabilities before top-p or top-k on both sides, or hide the same "
             "tokens on both."},
    CauseRow{Cause::rounded_table, "rounded-table", Verdict::rounding},
};

constexpr bool rows_follow_the_enumeration() {
  for (std::size_t i = 0; i < kCauses.size(); ++i) {
    if (static_cast<std::size_t>(kCauses[i].cause) != i) return false;
  }
  return true;
}
static_assert(rows_follow_the_enumeration());

}  // namespace

template <>
Strings spellings<Cause>() {
  Strings names;
  for (const auto& row : kCauses) names.emplace_back(row.name);
  return names;
}

Verdict verdict_of(Cause cause) { return kCauses.at(static_cast<std::size_t>(cause)).verdict; }

std::string_view remedy_for(Cause cause) {
  return kCauses.at(static_cast<std::size_t>(cause)).remedy;
}

}  // namespace shardiff
