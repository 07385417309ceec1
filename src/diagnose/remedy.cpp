#include "shardiff/diagnose/remedy.hpp"

namespace shardiff {

std::string_view remedy_for(Cause cause) {
  switch (cause) {
    case Cause::narrow_partials:
      return "To keep split-K's partial sums in fp32, set "
             "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False, or its "
             "fp16 twin. Accumulate micro-batches in an fp32 gradient.";
    case Cause::dropped_terms:
      return "Check the kernel's handling of a last, partial tile or split-K slice, and any mask, "
             "padding or micro-batch that leaves terms out. On a GPU, shardiff algos tests each "
             "algorithm at this shape.";
    case Cause::low_precision_operands:
      return "Keep the operands in their dtype: for TF32, set "
             "torch.backends.cuda.matmul.allow_tf32 = False. If it is intended, pass --allow "
             "tf32.";
    case Cause::low_precision_accumulation:
      return "Accumulate in fp32: leave allow_fp16_accumulation off, and widen before PyTorch's "
             "CPU layer_norm, and before a long sum, as in x.float().square().sum().";
    case Cause::low_precision_reduction:
      return "Sum across ranks in the result's dtype or a wider one. Check the communication "
             "dtype, such as FSDP's reduce_dtype, and any hook that compresses gradients.";
    case Cause::out_of_range:
      return "Compute that step in fp32 or bf16, or scale its operands down. A loss scale may be "
             "too high, or an epsilon too small.";
    case Cause::missing_reduction:
      return "All-reduce it over every rank that holds a part of the sum, and wait for that before "
             "using it.";
    case Cause::wrong_scale:
      return "Look for a mean where a sum belongs or the reverse, a second all-reduce, or a scale "
             "that is applied on one side only.";
    case Cause::bias_per_rank:
      return "Add the bias once: after the all-reduce, or on one rank only.";
    case Cause::shard_order:
      return "Give rank r chunk r, and gather in rank order. Check the group's rank list and any "
             "fused or two-level layout.";
    case Cause::duplicate_shard:
      return "Check the index with which each rank loads or gathers its shard.";
    case Cause::aliased_weight:
      return "Two parameters share one buffer. Check weight tying, and any cache of loaded or "
             "offloaded weights that is keyed by address.";
    case Cause::local_statistics:
      return "All-reduce each row's statistics before normalising, or split the norm by tokens.";
    case Cause::wrong_epsilon:
      return "Use the same epsilon on both sides. If the fitted one is intended, give it with "
             "--eps.";
    case Cause::double_count:
      return "Count each replicated, tied or data-parallel copy on one rank only, or sum over the "
             "shard group alone.";
    case Cause::replicas_disagree:
      return "Replicas must hold the same bits: broadcast it, or all-reduce it in place of "
             "computing it on each rank.";
    case Cause::inputs_differ:
      return "Give both sides the same operands: check seeds, checkpoint loading and optimizer "
             "steps before this layer.";
    default:
      return "";
  }
}

}  // namespace shardiff
