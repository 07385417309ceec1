// For each kind of evidence about a step: its sentence, what was fitted, and any remedy that is
// more particular than its cause's usual one.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "step_words.hpp"

namespace shardiff {
namespace {

struct CauseWords {
  std::string evidence;
  std::string remedy{};
  NamedNumbers fit{};
};

constexpr const char* kSameEpsilon = "Use the same epsilon on both sides.";

std::string ranks_text(const std::vector<Index>& ranks) {
  return runs_text("rank", {ranks.begin(), ranks.end()});
}

std::string offset_text(Index offset) {
  return fmt::format("{} {}", counted(std::abs(offset), "position"),
                     offset > 0 ? "further on" : "further back");
}

// ---- At the start

CauseWords words_for(const why::OnlySomeStartRight& found, Cause /*cause*/) {
  return {
      fmt::format("only on {} does it start from the reference's values", ranks_text(found.ranks))};
}

CauseWords words_for(const why::UnequalStarts& /*found*/, Cause /*cause*/) {
  return {"each rank holds all of it, and they start from different values",
          "Seed every rank alike, or broadcast the weights before training."};
}

CauseWords words_for(const why::DuplicateShard& /*found*/, Cause /*cause*/) {
  return {"some ranks hold the same shard, and none holds the rest"};
}

CauseWords words_for(const why::RoundedStart& found, Cause /*cause*/) {
  return {"it starts from the other side's values, rounded to " + found.dtype,
          found.is_buffer
              ? "Keep this buffer in fp32: model.to(dtype) rounds buffers too."
              : "Start both sides from the same values: round the master weights too, or "
                "give both the fp32 ones."};
}

CauseWords words_for(const why::AliasedWeight& found, Cause /*cause*/) {
  return {"it has the values of " + found.name};
}

CauseWords words_for(const why::OtherStart& /*found*/, Cause /*cause*/) {
  return {"it starts from other values",
          "Load the same weights on both sides, and capture before any step changes them."};
}

CauseWords words_for(const why::MisplacedSlices& found, Cause /*cause*/) {
  using enum why::MisplacedSlices::What;
  if (found.what == shards)
    return {fmt::format("the shards of {} lie on ranks {}, in that order", found.parameter,
                        fmt::join(found.ranks, ", "))};
  std::string how = "is transposed";
  if (found.what == moved)
    how = "has the right values, in another order in " + selection_text(found.slices[0]);
  if (found.what == backwards)
    how = fmt::format("has the right values, but {} holds {} before {}", ranks_text(found.ranks),
                      selection_text(found.slices[0]), selection_text(found.slices[1]));
  return {found.parameter + ' ' + how,
          "Load or convert this parameter in the order in which the module uses it."};
}

// ---- In any tensor

CauseWords words_for(const why::NoGradient& found, Cause /*cause*/) {
  return {
      "no gradient reaches it, and on the other side one does",
      found.of_parameter
          ? "Look for a detach(), no_grad or requires_grad=False on that side, or a collective "
            "that autograd does not know, between this layer and the loss."
          : "Look for a detach() or no_grad there, or a collective that autograd does not know."};
}

CauseWords words_for(const why::NonFinite& /*found*/, Cause /*cause*/) {
  return {"it has NaN or infinity, and on the other side it has not",
          "Look at what changes it after its layer: a hook, a reduction, a division by a count of "
          "zero, or a buffer that was never cleared."};
}

CauseWords words_for(const why::Unreduced& found, Cause /*cause*/) {
  std::string text =
      found.used_for.empty()
          ? fmt::format("each rank holds only its own part: their {} is the reference's",
                        found.is_mean ? "mean" : "sum")
          : "the ranks' values add up to the reference's, but each rank's is used as it is, for " +
                found.used_for;
  if (std::set(found.ranks.begin(), found.ranks.end()).size() > 1) {
    text += ". The reduction is missing over " + ranks_text(found.ranks);
    if (!found.axes.empty()) text += ", the mesh axis " + joined(found.axes, " or ");
  }
  if (!found.is_mean || !found.used_for.empty()) return {text};
  return {
      text,
      "Average it over the ranks before the optimizer's step. With DDP, the step's last forward "
      "and backward passes must be outside no_sync(), and go through the wrapper."};
}

CauseWords words_for(const why::NeverSent& /*found*/, Cause /*cause*/) {
  return {
      "ranks that hold the same weights have different gradients, which went through no "
      "collective"};
}

CauseWords words_for(const why::Race& found, Cause /*cause*/) {
  const std::string line =
      found.started_at ? fmt::format(" at {}:{}", found.started_at->file, found.started_at->line)
                       : "";
  if (found.collective.empty() && found.writes)
    return {
        fmt::format("memory is written on one stream, with no wait since it was read on another{}",
                    line),
        "Have the stream that writes call wait_stream() first. If the tensor was freed in "
        "between, call record_stream() on it, or keep it until that wait."};
  if (found.collective.empty())
    return {
        fmt::format(
            "a tensor is read on one stream, with no wait since it was written on another{}", line),
        "Have the stream that reads it call wait_stream() or wait_event() first."};
  return {
      fmt::format("a tensor is {} while the {} that began{} still has it. Nothing has waited for "
                  "that, so the result depends on timing",
                  found.writes ? "written" : "read", operator_text(found.collective), line)};
}

CauseWords words_for(const why::SameData& found, Cause /*cause*/) {
  if (!found.is_noise)
    return {"these ranks have the same samples, and then average their gradients"};
  return {"the ranks have other samples, but draw the same noise for them",
          "Once the model is built, seed each data-parallel rank with a number of its own."};
}

CauseWords words_for(const why::OtherMasks& found, Cause /*cause*/) {
  if (found.is_recomputed)
    return {"its recomputation draws another dropout mask than its forward pass did",
            "Restore the generator's state before recomputing, as preserve_rng_state=True does."};
  return {"these ranks have the same tensor, and draw other dropout masks for it",
          "Seed the ranks that share a tensor alike."};
}

CauseWords words_for(const why::OtherInput& found, Cause /*cause*/) {
  return {fmt::format("with equally many ranks, each run has {} that the other lacks",
                      found.name.empty() ? "tokens" : "rows of " + found.name),
          "Check the sampler and the seeds. A resumed run must restore its epoch and position."};
}

CauseWords words_for(const why::OtherBits& found, Cause /*cause*/) {
  return {fmt::format("the same command gave other bits, first in {}",
                      operator_text(found.operator_name))};
}

CauseWords words_for(const why::RoundedIntegers& found, Cause /*cause*/) {
  return {
      fmt::format("whole numbers were rounded to others in {}, and are used as indices or counts. "
                  "The capture went on with the right ones, which plain training does not",
                  found.dtype),
      "Keep ids, positions and counts in an integer dtype. FSDP rounds floating-point inputs "
      "unless cast_forward_inputs=False."};
}

CauseWords words_for(const why::LocalStatistics& found, Cause /*cause*/) {
  const std::array<CauseWords, 3> all{
      {{"this BatchNorm takes its mean and variance from each rank's or micro-batch's own samples",
        "Use nn.SyncBatchNorm, or a norm that does not couple samples, such as GroupNorm."},
       {"each rank pairs its samples only with its own, as with in-batch negatives",
        "Gather the other ranks' samples first, with a collective that autograd knows."},
       {"a sum or mean on that line covers only a rank's own part, and is used as if it covered "
        "the whole",
        "All-reduce that statistic before you use it."}}};
  return all[static_cast<std::size_t>(found.what)];
}

CauseWords words_for(const why::ReplicasDrifted& /*found*/, Cause /*cause*/) {
  return {"ranks that began with the same values now have different ones"};
}

CauseWords words_for(const why::Reordered& found, Cause /*cause*/) {
  const std::array<std::string, 5> texts{
      "it has the right values, in another order", "it has the right rows, in another order",
      "its rows have the right values, in other columns",
      "its keys and its values are in different orders",
      fmt::format("it adds the right rows of {}, each to another token", found.name)};
  return {texts[static_cast<std::size_t>(found.what)]};
}

CauseWords words_for(const why::Scaled& found, Cause /*cause*/) {
  const double factor = found.factor;
  const std::string times = fmt::format("{:.7g} times the reference's", factor);
  const std::array<CauseWords, 10> all{
      {{"it is " + times},
       {"it is " + times, "Clip both sides to the same limit, by the norm of the whole gradient."},
       {"this part of it is " + times},
       {fmt::format("its scores before the softmax are {:.6g} times the reference's", factor),
        "Scale the scores alike on both sides: by the size of one head, which sharding does not "
        "change."},
       {fmt::format("its real values are {:.7g} times their fp64 twins", factor),
        "A kernel there is wrong in this dtype, and right in fp64. Replace it."},
       {fmt::format("{} is added to it {:.7g} times", found.name, factor)},
       {fmt::format("on the way there, the result of {} is {}", operator_text(found.name), times),
        "Look at the numbers on that line. One may be the size of a shard, or a count of ranks, "
        "where the size of the whole is meant."},
       {fmt::format("one term of the loss counts {:.3g} times as much, beside the others, as in "
                    "the reference",
                    factor),
        "Scale every term alike for the ranks and the micro-batches. A term that is a mean already "
        "needs no factor that a sum over tokens needs."},
       {"before clipping, it is " + times +
        ". Clipping hides that, for as long as the norm is over its limit"},
       {fmt::format("{} gives {:.5g} times what its wide form does", operator_text(found.name),
                    factor),
        "The kernel is wrong, since the other side agrees with the form. Replace it."}}};
  CauseWords words = all[static_cast<std::size_t>(found.what)];
  words.fit["factor"] = factor;
  return words;
}

CauseWords words_for(const why::Miscompiled& found, Cause /*cause*/) {
  return {fmt::format(
      "with {} compiled, it is {:.2g} from its twin, and with eager code {:.2g}{}", found.region,
      found.errors[0], found.errors[1],
      found.first_gradient.empty() ? "" : ". The first wrong gradient is " + found.first_gradient)};
}

CauseWords words_for(const why::LostRows& found, Cause cause) {
  const std::string share = fmt::format("{} of its {} rows", found.lost, found.rows);
  if (cause == Cause::inputs_differ)
    return {
        "no rank was given the data for " + share,
        "Give the ranks together exactly the reference's batch: check the sampler, and the rank "
        "that it is told."};
  return {
      share + (found.may_be_absent ? " are zero or on no rank" : " are zero"),
      "Look for a mask, a capacity limit or the bounds of a shard that leaves these tokens out."};
}

CauseWords words_for(const why::RepeatedBias& found, Cause /*cause*/) {
  return {fmt::format("the bias was added on each of the {} ranks, before their sum{}", found.ranks,
                      found.is_still_zero ? ". It is still zero, so no value shows that yet" : ""),
          "",
          {{"times", found.ranks}}};
}

CauseWords words_for(const why::DroppedSummand& found, Cause /*cause*/) {
  return {found.name + " is not added to it",
          "Add it on every rank, and wait for the collective that brings it."};
}

CauseWords words_for(const why::OtherSetting& found, Cause cause) {
  const bool is_epsilon = cause == Cause::wrong_epsilon;
  return {fmt::format("its {} is {:.7g}, and the reference's is {:.7g}", found.name,
                      found.numbers[0], found.numbers[1]),
          is_epsilon
              ? kSameEpsilon
              : "Build both models from the same configuration, and put them in the same mode.",
          {{is_epsilon ? "eps" : found.name, found.numbers[0]}}};
}

CauseWords words_for(const why::FittedEpsilon& found, Cause /*cause*/) {
  return {fmt::format(
              "its rows are normalised with an epsilon of {:.2g}, and the reference's with {:.2g}",
              found.numbers[0], found.numbers[1]),
          kSameEpsilon,
          {{"eps", found.numbers[0]}}};
}

// ---- In attention

CauseWords words_for(const why::OtherHead& found, Cause /*cause*/) {
  return {fmt::format(
      "query head {} reads the {} of head {}, and in the reference those of head {}",
      found.query_head, found.of_values ? "values" : "keys", found.heads[0], found.heads[1])};
}

CauseWords words_for(const why::OtherKeys& found, Cause /*cause*/) {
  const auto keys_text = [](const std::set<Index>& keys) {
    return keys.empty() ? "no key" : runs_text("key", keys);
  };
  std::string text = fmt::format("query {}", found.query);
  if (found.sequence) text += fmt::format(" of sequence {}", *found.sequence);
  text += " sees " + keys_text(found.keys[0]);
  if (found.of_other_sequences > 0)
    text += fmt::format(" and {} that the reference has in another sequence or head",
                        found.of_other_sequences);
  if (found.unknown > 0)
    text += fmt::format(" and {} that the reference lacks, such as padding", found.unknown);
  return {text + ". In the reference it sees " + keys_text(found.keys[1])};
}

CauseWords words_for(const why::OtherRotation& found, Cause /*cause*/) {
  if (found.has_other_pairs)
    return {
        "its queries and keys match the reference's at position 0, and after it other pairs of "
        "their features are rotated",
        "Rotate the same pairs on both sides: neighbours, or a feature of each half. For the other "
        "layout, reorder the rows of the query and key weights."};
  if (!found.offset)
    return {"its queries and keys match the reference's, rotated by other angles",
            "Give both sides the same positions, and the same base and scaling for the rotary "
            "embedding."};
  return {fmt::format("the {} match the reference's, rotated {}{}",
                      found.of_queries ? "queries" : "keys", offset_text(*found.offset),
                      found.of_queries ? ", while some keys are not shifted with them" : ""),
          "",
          {{"offset", *found.offset}}};
}

CauseWords words_for(const why::OtherPositions& found, Cause /*cause*/) {
  return {fmt::format("tokens{} lie {} than in the reference{}",
                      found.ranks.empty() ? "" : " on " + runs_text("rank", found.ranks),
                      offset_text(found.offset),
                      found.has_other_offsets ? ", and some have other offsets" : ""),
          "",
          {{"offset", found.offset}}};
}

// ---- In the loss

CauseWords words_for(const why::UnevenRows& found, Cause /*cause*/) {
  return {"its " + factors_text(found)};
}

std::string share_name(const why::TokenWeights::Share& share) {
  Strings parts;
  if (share.micro_batch > 0) parts.push_back(fmt::format("micro-batch {}", share.micro_batch));
  if (share.rank) parts.push_back(fmt::format("rank {}", *share.rank));
  const std::string name = joined(parts, " of ");
  return share.reference_micro_batch == 0 ? name
                                          : fmt::format("the reference's micro-batch {} on {}",
                                                        share.reference_micro_batch, name);
}

CauseWords words_for(const why::TokenWeights& found, Cause /*cause*/) {
  CauseWords words{};
  Strings parts;
  for (const auto& share : found.shares) {
    const std::string name = share_name(share);
    parts.push_back(
        fmt::format("{:.4g} for the {} of {}", share.weight, counted(share.tokens, "token"), name));
    words.fit["weight of " + name] = share.weight;
    words.fit["tokens of " + name] = static_cast<double>(share.tokens);
  }
  words.evidence = "where the reference has 1, the weights are " + listed(parts, 4);
  if (found.are_means)
    words.evidence += ". So each takes the mean of its own tokens, and those means count alike";
  return words;
}

CauseWords words_for(const why::OtherTargets& found, Cause /*cause*/) {
  const std::string tokens = counted(found.tokens, "token");
  const std::array<std::string, 3> texts{
      "the ranks' loss counts tokens that the reference's ignores",
      fmt::format("the ranks' loss ignores {} that the reference's counts", tokens),
      "it is the gradient for other targets, in " + tokens};
  return {texts[static_cast<std::size_t>(found.what)],
          "Give both sides the same targets and the same loss mask. Shift the labels before a "
          "sequence is cut, and ignore padding."};
}

// ---- After the backward pass

CauseWords words_for(const why::ZeroPart& /*found*/, Cause /*cause*/) {
  return {"this part of it is zero",
          "Check the bounds of each rank's shard, and of each bucket that is reduced."};
}

CauseWords words_for(const why::StaleGradient& /*found*/, Cause /*cause*/) {
  return {
      "it still holds the gradient of the step before",
      "Clear it after each step. zero_grad() clears only the optimizer's own parameters, and no "
      "buffer that gradients are added up in."};
}

// "micro-batch 1", "rank 1", or "micro-batch 2 of rank 0".
std::string origin_text(const why::WrongTerms::Origin& origin) {
  Strings parts;
  if (!origin.passes.empty()) parts.push_back(runs_text("micro-batch", origin.passes));
  if (!origin.ranks.empty()) parts.push_back(runs_text("rank", origin.ranks));
  return joined(parts, " of ");
}

CauseWords words_for(const why::WrongTerms& found, Cause cause) {
  if (cause == Cause::dropped_terms)
    return {fmt::format("it lacks what {} added", origin_text(found.odd)),
            "Add each micro-batch's and rank's gradient to the sum. Look for a zero_grad(), an "
            "assignment or a kernel that overwrites it."};
  Strings weights;
  for (const auto& [origin, weight] : found.weights)
    weights.push_back(fmt::format("{:.6g} for {}", weight, origin_text(origin)));
  const double first = found.weights.front().second;
  return {found.are_alike ? fmt::format("what {} added counts {:.6g} times, and the rest once",
                                        origin_text(found.odd), first)
                          : "its terms have the wrong weights: " + listed(weights, 4),
          cause == Cause::double_count
              ? "Reduce each backward pass's own gradient, or the sum once after the last pass. "
                "Reducing the running sum every time counts the earlier passes again."
              : "Scale each micro-batch's gradient once, and not the running sum.",
          {{"factor", first}}};
}

std::string if_under_limit(bool is_under_limit) {
  return is_under_limit ? ". The norm is still under the limit, so no value shows that yet" : "";
}

CauseWords words_for(const why::ClipsByOwnNorm& found, Cause /*cause*/) {
  if (found.is_before_reduction)
    return {"each rank clips its own gradients, before they are reduced",
            "Reduce the gradients first, and then clip them."};
  return {"each rank clips by the norm of its own gradients" + if_under_limit(found.is_under_limit),
          "All-reduce the squared norm over the ranks that hold other shards, and clip by the root "
          "of that."};
}

CauseWords words_for(const why::NormCountsCopies& found, Cause /*cause*/) {
  return {"the norm counts every rank's copy of a shared gradient" +
          if_under_limit(found.is_under_limit)};
}

CauseWords words_for(const why::OptimizerSettings& found, Cause /*cause*/) {
  CauseWords words{"", "Give every rank's optimizer the same settings, groups and schedule."};
  Strings parts;
  for (const auto& [name, numbers] : found.settings) {
    words.fit[name] = numbers[0];
    parts.push_back(
        fmt::format("{} is {:.7g} where the reference's is {:.7g}", name, numbers[0], numbers[1]));
  }
  words.evidence = listed(parts, 3);
  return words;
}

CauseWords words_for(const why::OptimizerState& found, Cause /*cause*/) {
  const auto is = [&](const char* how) {
    return fmt::format("its {} is {} before the step, and the reference's is not", found.name, how);
  };
  const std::array<std::string, 4> texts{
      fmt::format("its state has counted {} steps, and the reference's {}", found.steps[0],
                  found.steps[1]),
      is("missing"), is("zero"), "it has a state from earlier steps, and the reference's has none"};
  return {
      texts[static_cast<std::size_t>(found.what)],
      "Keep the optimizer's state from step to step, and save and load every rank's part of it."};
}

CauseWords words_for(const why::OtherUpdate& found, Cause /*cause*/) {
  if (found.factor == 0)
    return {
        "it did not change, and the reference's did",
        "Give it to the optimizer, and copy each updated shard back to every rank that holds it."};
  const auto& [own, wanted] = found.optimizers;
  const std::string classes = own.empty()
                                  ? ""
                                  : fmt::format(". The optimizer is {}, and the reference's is {}",
                                                listed(own, 2), listed(wanted, 2));
  if (found.factor)
    return {
        fmt::format("it changed {:.7g} times as much as the reference's{}", *found.factor, classes),
        "",
        {{"factor", *found.factor}}};
  return {
      "no setting that was captured differs, so look at the state, and at statistics that are "
      "taken over a shard in place of the whole" +
      classes};
}

// ---- Beside twins that agree

CauseWords words_for(const why::Overflowed& /*found*/, Cause /*cause*/) {
  return {"it has NaN or infinity where its fp64 twin is finite"};
}

CauseWords words_for(const why::LostPrecision& found, Cause cause) {
  const std::string errors = errors_text(found);
  if (cause == Cause::low_precision_accumulation) return {errors};
  if (cause == Cause::low_precision_reduction)
    return {fmt::format("it is sent in {}, so that {}", found.dtype, errors)};
  return {fmt::format("it is rounded to {}, so that {}", found.dtype, errors),
          "Use the same dtypes and autocast on both sides. If this is intended, pass --allow "
          "low-precision-operands."};
}

CauseWords words_for(const why::LostUpdate& found, Cause /*cause*/) {
  return {fmt::format("the optimizer steps it in {}, whose rounding changes the update by {}. The "
                      "other side steps it in {}",
                      found.dtypes[0], percent(found.share), found.dtypes[1]),
          "Keep master weights in fp32 on both sides. With FSDP, shard the fp32 model, and set "
          "param_dtype."};
}

CauseWords words_for(const why::FusedOrder& found, Cause /*cause*/) {
  std::array<Strings, 2> layers;
  for (const std::size_t side : {0U, 1U}) {
    for (const std::string& part : found.parts[side])
      layers[side].push_back(split(owner_of(part), '.').back());
  }
  return {fmt::format("in the fused weight, rank {} has {}, and the reference's order is {}",
                      found.rank, joined(layers[0], " then "), joined(layers[1], " then ")),
          "Join the parts in the order in which the module splits its result, and shard each part "
          "on its own."};
}

CauseWords words_for(const why::OtherSampling& found, Cause /*cause*/) {
  Strings parts;
  CauseWords words;
  if (const auto& [own, theirs] = found.temperatures; own && theirs) {
    parts.push_back(fmt::format(
        "the temperature is {:.4g} on the unsharded side, and {:.4g} on the sharded one", *own,
        *theirs));
    words.fit["unsharded_temperature"] = *own;
    words.fit["sharded_temperature"] = *theirs;
  }
  for (const std::size_t side : {kReference, kCandidate}) {
    if (const auto kept = found.kept[side])
      parts.push_back(
          fmt::format("the {} side renormalises over {}{}, as top-p or top-k does",
                      kSideNames[side], counted(*kept, "token"),
                      found.mass > 0 && !found.kept[1 - side]
                          ? fmt::format(" with {} of the probability", percent(found.mass))
                          : ""));
  }
  words.evidence = "the logits agree, but " + joined(parts, ", and ");
  return words;
}

CauseWords words_for(const why::RoundedTable& found, Cause /*cause*/) {
  return {
      fmt::format("it reads a table that was rounded to {} at start-up{}", found.dtype,
                  found.is_fitted ? ". Its twins are the sines and cosines that round to it" : "")};
}

CauseWords words_for(const why::NearTies& found, Cause /*cause*/) {
  return {
      fmt::format("rounding would have changed {}, which followed the twins in this capture. In "
                  "plain training, the two runs can choose differently there",
                  counted(found.count, "choice")),
      "",
      {{"count", found.count}}};
}

CauseWords words_for(const Finding& found, Cause /*cause*/) {
  return {found.evidence, found.remedy, found.fit};
}

}  // namespace

Finding finding_for(const StepCause& cause) {
  if (const auto* own = std::get_if<Finding>(&cause.evidence)) return *own;
  CauseWords words =
      std::visit([&](const auto& found) { return words_for(found, cause.cause); }, cause.evidence);
  if (cause.setting) words.evidence += ": " + words_for(*cause.setting, cause.cause).evidence;
  return {cause.cause, words.evidence, words.fit, words.remedy, cause.basis};
}

}  // namespace shardiff
