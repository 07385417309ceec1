// Where a twin was lost, and what would do without that kernel.
#include <fmt/format.h>

#include <algorithm>

#include "describe.hpp"
#include "shardiff/trace/limits.hpp"
#include "step_words.hpp"

namespace shardiff {
namespace {

// By a part of the kernel's name, of its optimizer's, or of the path of its file.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kSwitches{{
    {"deepspeed's", "Set \"torch_adam\": true among the optimizer's params in DeepSpeed's config."},
    {"FusedAdam", "Use torch.optim.AdamW(fused=True) in its place."},
    {"bitsandbytes", "Load the model unquantised, and use one of torch.optim's optimizers."},
    {"flash_attn", "Pass attn_implementation=\"sdpa\" to transformers, or call SDPA."},
    {"xformers", "Call scaled_dot_product_attention in its place."},
    {"liger_kernel", "Set use_liger_kernel=False."},
    {"transformer_engine", "Pass --transformer-impl local to Megatron."},
    {"fused_softmax", "Pass --no-masked-softmax-fusion to Megatron."},
    {"tensor_parallel/layers", "Pass --no-gradient-accumulation-fusion to Megatron."},
    {"norm", "Use nn.LayerNorm or nn.RMSNorm in its place."},
}};

std::string switch_for(const TwinLoss& loss) {
  const std::string known = joined({loss.what, loss.reason, loss.line ? loss.line->file : ""}, " ");
  const auto* found = std::ranges::find_if(
      kSwitches, [&](const auto& each) { return known.find(each.first) != std::string::npos; });
  return std::string(found == kSwitches.end() ? "Switch that kernel off." : found->second);
}

std::string remedy_for(const TwinLoss& loss) {
  if (loss.kind == StepEvent::Kind::constant)
    return loss.line ? "Give it all 17 digits."
                     : "Make it with torch.tensor(), after the capture has begun.";
  if (loss.kind == StepEvent::Kind::earlier) return "Compute it after the capture has begun.";
  if (loss.kind == StepEvent::Kind::table) return "Keep it in fp32.";
  if (loss.kind == StepEvent::Kind::imported)
    return "Keep those values in tensors: use clone() in place of NumPy or pickle.";
  if (loss.what.ends_with("viewed as integers"))
    return "Keep them as floats while you test. To send fp8, cast it to bf16 first.";
  if (loss.what.starts_with("c10d::"))
    return "Enter the capture on every rank, and send floats as floats.";
  return fmt::format("{} Or give it a shardiff.wide_form{}.", switch_for(loss),
                     unit_of(loss.dtype) > kFp32Unit ? ", or run in fp32" : "");
}

}  // namespace

std::string note_for(const TwinLoss& loss, double sensitivity) {
  return fmt::format(
      "On the {} side, rounding entered the twins through {} ({}){}.{} From there on, only "
      "differences above {} are sure to be found. {}",
      kSideNames[loss.side], loss.what, listed(place_names(loss.modules), 2),
      loss.line ? fmt::format(", at {}:{}", loss.line->file, loss.line->line) : "",
      loss.reason.empty() ? "" : fmt::format(" It {}.", loss.reason),
      sensitivity < kWantedSensitivity ? short_number(sensitivity, 1) : percent(sensitivity),
      remedy_for(loss));
}

}  // namespace shardiff
