// The sentences for a step's places, observations, gaps and notes.
#include "step_words.hpp"

#include <fmt/format.h>

#include "describe.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

template <class... Cases>
struct Overloaded : Cases... {  // NOLINT(misc-multiple-inheritance): each is a lambda
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

const char* remedy_for(UnreadEnd::Why why) {
  using enum UnreadEnd::Why;
  if (why == flat)
    return "The optimizer has tensors in which the parameters were not found. Use a learning rate "
           "above zero, and copy the result back before the capture ends.";
  if (why == scattered)
    return "Megatron's distributed optimizer reduces only each rank's part of it. Call "
           "optimizer.step() before the capture ends.";
  if (why == freed)
    return "It was cleared or moved before an optimizer got it. End the capture before "
           "zero_grad(), or turn offloading off. With DeepSpeed, capture engine.step() too.";
  return "It has another shape or placement than its parameter had at the start, or is offloaded. "
         "Begin and end the capture while the parameters are sharded.";
}

Missing missing_for(const gap::OtherStepCount& found) {
  return {fmt::format("The unsharded capture has {} and the sharded one {}",
                      counted(found.counts[0], "step"), found.counts[1]),
          "Capture the same number of optimizer steps on both sides."};
}

Missing missing_for(const gap::NonFinite& found) {
  return {fmt::format("Both sides have NaN or infinity in the {} of {}", word_for(found.kind),
                      listed(found.names, 3)),
          "Find the first step that gives NaN or infinity, and capture the one before."};
}

Missing missing_for(const gap::OtherData& found) {
  return {
      fmt::format("The two runs were given other data in step {}: each has {} that the other lacks",
                  found.step, found.input.empty() ? "tokens" : "rows of " + found.input),
      "Give the ranks together exactly the reference's batch: check the sampler and seeds."};
}

Missing missing_for(const gap::MoreData& found) {
  return {
      fmt::format(
          "In step {}, the ranks together were given {:.1f} times as much data as the reference",
          found.step, found.ratio),
      "Divide each rank's batch size by the number of data-parallel ranks."};
}

Missing missing_for(const gap::RandomNumbers& found) {
  return {fmt::format("The runs part where random numbers are drawn, {}{}, as for dropout",
                      found.module ? "in " : "", place_names({found.module}).front()),
          "Sharded and unsharded runs draw different masks. Set every dropout to 0, or call "
          "model.eval(), on both sides."};
}

Missing missing_for(const gap::ChangedChoice& found) {
  return {fmt::format(
              "The runs part in a few tokens, and rounding may have changed a choice ({} in {})",
              found.choice, shown_name(found.module)),
          "Capture with fp64 twins, and switch off any custom kernel before that choice. Or run "
          "both sides in fp32."};
}

Missing missing_for(const gap::FusedAttention& found) {
  return {fmt::format("The runs part at {}, where a fused attention kernel can be that far off and "
                      "still correct",
                      found.tensor),
          "Capture with fp64 twins: leave out --no-shadow or shadow=False."};
}

Missing missing_for(const gap::OneSidedUpdate& found) {
  return {fmt::format("In step {}, only the {} capture has an update", found.step,
                      kSideNames[found.side]),
          "Capture the optimizer's step on both sides, or on neither."};
}

Missing missing_for(const gap::ZeroGradients& /*found*/) {
  return {"Every gradient is zero",
          "Check that some token counts in the loss, and that the gradients do not underflow."};
}

Missing missing_for(const gap::NothingCompared& /*found*/) {
  return {"No gradient and no output with values other than zero was compared",
          "Run the model during the capture, and let `only` select a module with parameters."};
}

Missing missing_for(const gap::OneSidedResults& /*found*/) {
  return {"Some gradients or updates are in one capture only",
          "Capture the same passes and optimizer steps on both sides."};
}

Missing missing_for(const gap::UnmatchedOutputs& found) {
  return {"The sharded capture lacks all or a part of " + listed(found.names, 3),
          "Have both sides compute the same outputs, for the same tokens."};
}

Missing missing_for(const gap::UnpairedParameters& found) {
  return {fmt::format("{} ({}) {} in the {} capture only",
                      counted(std::ssize(found.names), "parameter"), listed(found.names, 3),
                      found.names.size() == 1 ? "is" : "are", kSideNames[found.side]),
          "Load the same weights on both sides. If they are offloaded or quantised, turn that off. "
          "--rename OLD=NEW or rename= pairs them by name, and --only or only= leaves them out."};
}

Missing missing_for(const gap::OtherSizes& found) {
  return {fmt::format("The ranks' pieces of {} do not add up to the reference's size",
                      listed(found.names, 3)),
          "Capture every rank that holds a piece, and pad with zeros or on both sides."};
}

Missing missing_for(const gap::Unread& found) {
  return {fmt::format(
              "The {} of {} could not be read in the {} capture",
              found.why == UnreadEnd::Why::update ? "update" : "gradient",
              found.names == Strings{""} ? "a tensor outside the model" : listed(found.names, 3),
              kSideNames[found.side]),
          remedy_for(found.why)};
}

Missing missing_for(const gap::OutsideModel& found) {
  return {fmt::format("The script also ran {}, outside the model that was captured",
                      listed(found.classes, 3)),
          "Choose the model with record's --model CLASS, or put its parts into one nn.Module."};
}

Missing missing_for(const gap::PartAtAllowed& found) {
  if (std::holds_alternative<why::RoundedStart>(found.cause.evidence))
    return {"The two sides start from other values, so their twins differ",
            finding_for(found.cause).remedy};
  if (found.cause.cause == Cause::local_statistics)
    return {"The runs part at the local statistics, and could not be compared from there on",
            "Give the reference each rank's samples as a micro-batch of their own."};
  return {"The runs part where precision is lost, and could not be compared from there on",
          "Capture with fp64 twins, which lose none."};
}

Missing missing_for(const gap::Unseeded& found) {
  return {fmt::format("Each run drew its own starting values for {} ({})",
                      counted(std::ssize(found.names), "parameter"), listed(found.names, 2)),
          "Load one checkpoint on both sides, or seed the model and build it whole before you "
          "shard it."};
}

Missing missing_for(const gap::WeakTests& found) {
  return {fmt::format(
              "Rounding has entered the twins, so {} could be tested only to {}. A pass needs {}",
              listed(found.names, 2), percent(found.sensitivity), percent(found.wanted)),
          fmt::format("Give the twins back as the notes say, or run both sides in fp32. "
                      "--sensitivity {:.2g} accepts this much.",
                      found.sensitivity * 1.06)};
}

Missing missing_for(const gap::WithinNoise& found) {
  return {fmt::format("The runs part at {} by {:.2g}, which {} could also explain", found.tensor,
                      found.difference,
                      found.is_ill_conditioned ? "an ill-conditioned operator" : "rounding"),
          found.is_ill_conditioned
              ? "Run both sides in fp32, whose errors show the conditioning."
              : "Capture with twins, and switch off any kernel that loses them."};
}

Missing missing_for(const gap::NoUpdate& found) {
  return {fmt::format("The optimizer did not change {}, so no update was tested",
                      listed(found.names, 3)),
          "Capture until the learning rate is above zero, as record does without --steps, or raise "
          "it."};
}

Missing missing_for(const gap::BlockedGradients& found) {
  return {fmt::format("The gradient of {} is zero, since {} began as zero", listed(found.names, 2),
                      listed(found.zero_weights, 2)),
          "Capture until those have been updated and used, as record does without --steps, or "
          "start them from other values."};
}

Missing missing_for(const gap::UnknownShardOrder& found) {
  return {fmt::format("The ranks have the parts of the gradient of {} out of order. It began as a "
                      "constant, so its values do not show whether the layout means that",
                      listed(found.names, 2)),
          "Capture one more step, or start it from random values."};
}

Missing missing_for(const gap::NeverReduced& found) {
  return {
      fmt::format("The ranks had the same data, and {} the gradient of {} being reduced",
                  found.has_twins ? "no collective shows" : "a capture without twins does not show",
                  listed(found.names, 3)),
      "Give each rank its own part of the batch."};
}

Missing missing_for(const gap::IdleOptimizer& found) {
  return {
      fmt::format("The optimizer of {} did not step, while another did", listed(found.names, 3)),
      "Capture until every optimizer has stepped, as record does without --steps."};
}

Missing missing_for(const gap::SkippedStep& found) {
  return {
      fmt::format("The loss scaler skipped step {}, since its gradients overflowed", found.step),
      "Capture until the scale has come down, or begin with a lower one."};
}

Missing missing_for(const gap::RanEagerly& found) {
  const char* remedy = "Switch torch.compile off on both sides";
  if (found.lacks_plain_run)
    remedy = found.is_verified
                 ? "Its plain run failed. Mend that, as its output in the folder shows"
                 : "Give record the same command again, with --plain";
  return {
      fmt::format("Compiled code ran eagerly in the {} capture, so its own kernels were not tested",
                  kSideNames[found.side]),
      fmt::format("{}, or pass --allow eager.", remedy)};
}

Missing missing_for(const gap::PlainRunDiffers& found) {
  using enum gap::PlainRunDiffers::Why;
  constexpr const char* kSameRun =
      "Seed every generator, so that the script does the same each time";
  if (found.why == absent)
    return {fmt::format("The plain run did not have {} where its capture did", found.tensor),
            fmt::format("{}, or pass --allow eager.", kSameRun)};
  constexpr std::array<std::pair<const char*, const char*>, 5> kReasons{{
      {"it had other weights or data", kSameRun},
      {"compiled code may draw other random numbers", "Draw them outside compiled code"},
      {"rounding may have changed a choice, as of a router", "Run in fp32, or on other data"},
      {"rounding may have taken a value across a kink, as of ReLU", "Run on other data"},
      {"rounding in 16 bits may explain that", "Run in fp32"},
  }};
  const auto& [reason, remedy] = kReasons[static_cast<std::size_t>(found.why) - 1];
  return {fmt::format("In the plain run, {} is {} from its twin, but {}", found.tensor,
                      relative_size(found.difference), reason),
          fmt::format("{}, or pass --allow eager.", remedy)};
}

Missing missing_for(const gap::OffForm& found) {
  return {
      fmt::format("On the same inputs, {}{} is {} from its wide form, so its twins are not its own",
                  operator_text(found.kernel),
                  found.line ? fmt::format(" at {}:{}", found.line->file, found.line->line) : "",
                  relative_size(found.difference)),
      "The kernel is wrong, or computes in fewer bits, or else the form is wrong. Compare with "
      "a reference that does without the kernel, and without its form."};
}

Missing missing_for(const gap::WeakForms& found) {
  return {fmt::format("{} gave so few numbers that only a factor of {} would have shown",
                      listed(found.kernels, 2), percent(found.sensitivity)),
          fmt::format("Use a larger batch, or run in fp32. --sensitivity {:.2g} accepts this much.",
                      found.sensitivity * 1.06)};
}

Missing missing_for(const gap::NotFollowed& found) {
  if (found.step > 1)
    return {"The runs had the same data in step 1, so their readers advance differently",
            "Check that each rank's position moves on by the batch of all ranks together."};
  return {fmt::format("That data{} comes from no DataLoader, and from no random draw that the "
                      "reference could take over",
                      found.call ? fmt::format(", which the model gets at {}:{},", found.call->file,
                                               found.call->line)
                                 : ""),
          "Give a --reference whose batch is that of all ranks together."};
}

Missing missing_for(const gap::GuessedLayouts& found) {
  return {fmt::format("The forward passes differ, but each rank drew its own shard of {}, and "
                      "those were joined by a guess",
                      listed(found.names, 2)),
          "Draw each weight whole before you shard it, or load a checkpoint."};
}

Missing missing_for(const gap::SkippedSteps& /*found*/) {
  return {
      "The weights differ after the steps that were skipped, as rounding makes them on other "
      "numbers of ranks",
      "Start both runs from a checkpoint of that step, in place of --skip."};
}

Missing missing_for(const gap::OtherNorm& /*found*/) {
  return {
      "The gradients agree after clipping, but nothing shows that the ranks had the same norm "
      "before it",
      "Raise the limit until clipping does nothing, and capture again."};
}

Missing missing_for(const gap::PartialOutputs& found) {
  return {fmt::format("Each rank has a partial sum of {}, and the capture does not show whether "
                      "that is reduced",
                      listed(found.names, 3)),
          "Capture with twins, or reduce it inside the model."};
}

Missing missing_for(const gap::OtherPrompts& found) {
  return {fmt::format("The sharded side had other tokens in the prompt, or returned nothing, for "
                      "{} of the reference",
                      counted(found.sequences, "sequence")),
          "Give both sides the same token ids. Look at the chat template, and at a BOS token that "
          "only one adds."};
}

Missing missing_for(const gap::UntestedDecoding& found) {
  return {fmt::format("Only the prompts were compared: the other side has none of the tokens that "
                      "the {} side went on to decode",
                      kSideNames[found.side]),
          "Have one side score the tokens that the other has sampled, or sample greedily on both."};
}

Missing missing_for(const gap::ResultsInOtherOrder& /*found*/) {
  return {"The sharded side has the right results, but not in the order of its requests",
          "Check the indices that pick each request's last token."};
}

Missing missing_for(const gap::PairedInOrder& found) {
  return {fmt::format("The gradient of {} differs, but its first values do not show which "
                      "parameter it is, or in which order",
                      found.name),
          "Start it from random values, or load a checkpoint."};
}

Missing missing_for(const Missing& found) { return found; }

}  // namespace

std::string runs_text(const std::string& noun, const std::set<Index>& numbers, Index extent) {
  if (std::ssize(numbers) == extent && extent > 1) return "every " + noun;
  Strings runs;
  for (auto first = numbers.begin(); first != numbers.end();) {
    auto last = first;
    while (std::next(last) != numbers.end() && *std::next(last) == *last + 1) ++last;
    runs.push_back(first == last ? std::to_string(*first) : fmt::format("{} to {}", *first, *last));
    first = ++last;
  }
  const char* plural = noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{}{} {}", noun, numbers.size() > 1 ? plural : "", listed(runs, 4));
}

std::string noun_for(IndexKind kind) {
  constexpr std::array kNouns{"token",   "sequence", "row",  "column", "head",
                              "element", "slice",    "rank", "sample"};
  return kNouns[static_cast<std::size_t>(kind)];
}

std::string selection_text(const Selection& selection) {
  const auto& [kind, indices, extent, is_private] = selection;
  if (is_private && std::ssize(indices) < extent)
    return fmt::format("{} of {} {}s", indices.size(), extent, noun_for(kind));
  return runs_text(noun_for(kind), indices, extent);
}

std::string operator_text(const std::string& name) {
  const bool is_pytorchs = name.starts_with("aten::") || name.starts_with("c10d::");
  return is_pytorchs ? name.substr(name.find("::") + 2) : name;
}

Strings place_names(const std::vector<std::optional<std::string>>& modules) {
  Strings names;
  for (const auto& module : modules)
    names.push_back(module ? shown_name(*module) : "outside the model");
  return names;
}

std::string factors_text(const why::UnevenRows& found) {
  Strings parts;
  for (const auto& [factor, count] : found.rows)
    parts.push_back(fmt::format("{:.6g} on {}", factor, counted(count, "row")));
  return "rows are the reference's, times " + listed(parts, 4);
}

std::string errors_text(const why::LostPrecision& found) {
  return fmt::format("{} is {:.2g} from its fp64 twin, and on the other side {:.2g}", found.tensor,
                     found.errors[0], found.errors[1]);
}

std::string observation_text(const StepFault& fault) {
  using Text = std::string;
  const Overloaded text_of{
      [](const seen::NonFinite&) -> Text { return "It has NaN or infinity."; },
      [](const seen::RowsOnNoRank&) -> Text {
        return "No rank has these rows, and every row that they have is right.";
      },
      [](const seen::ExtraRows&) -> Text {
        return "Every row of the reference is there, but these ranks have others too.";
      },
      [](const seen::RightGradients&) -> Text {
        return "Its gradient is right, but it is not the reference's loss, nor a rank's share of "
               "it.";
      },
      [](const why::UnevenRows& found) { return "Its " + factors_text(found) + '.'; },
      [&](const seen::CommonFactor&) -> Text {
        return fault.place.kind == Place::Kind::clip
                   ? "Every gradient has this factor, after the reference's were clipped."
                   : "Every gradient has this factor, so it is in the loss, or in how the ranks' "
                     "gradients are averaged.";
      },
      [](const seen::SpreadByClip& found) {
        return fmt::format(
            "That changes the norm, so clipping leaves the others {:.4g} times the reference's.",
            found.factor);
      },
      [](const seen::ClipFactors& found) {
        Strings ranks;
        for (const double factor : found.ranks) ranks.push_back(fmt::format("{:.6g}", factor));
        return fmt::format(
            "The gradients agree until they are scaled: the reference's by {:.6g}, and the ranks' "
            "by {}.",
            found.reference, listed(ranks, 4));
      },
      [](const seen::WrongUpdates& found) {
        return fmt::format("From equal gradients, {} of {} got other values.", found.wrong,
                           counted(found.total, "parameter"));
      },
      [](const seen::MayBeFused& found) {
        return fmt::format(
            "No known cause fits. But {} is twice as wide as {}, and each rank holds one run of "
            "it. If it is a gate and an up projection in one, split each half on its own.",
            found.wide, found.narrow);
      },
      [&](const seen::WrongKernel& found) {
        return fmt::format(
            "The twins agree, but on the {} side a row's real values are {} from theirs, against "
            "{} "
            "before it. A kernel there is wrong in {}, and right in fp64.",
            kSideNames[fault.side], percent(found.row_error), percent(found.before), found.dtype);
      },
      [](const seen::OffForm& found) {
        return fmt::format(
            "The twins agree, but on the same inputs {} does not compute its wide form.",
            operator_text(found.kernel));
      }};
  return fault.observation ? std::visit(text_of, *fault.observation) : "";
}

Missing gap_text(const gap::Any& gap) {
  return std::visit([](const auto& found) { return missing_for(found); }, gap);
}

std::string note_for(const remark::Any& remark) {
  const Overloaded text_of{
      [](const remark::ExcusedError& found) {
        return fmt::format(
            "On the {} side, {}. That starts at {} in {}, where correct code can be that far off.",
            kSideNames[found.side], errors_text(found.error), found.kernel,
            shown_name(found.place));
      },
      [](const remark::OtherBuffers& found) {
        return fmt::format("Buffers of other sizes on the two sides were not compared: {}.",
                           listed(found.names, 3));
      },
      [](const remark::OtherOutputs& found) {
        return fmt::format(
            "The ranks return {} for their own samples only, in another shape, or not at all. That "
            "was not compared.",
            listed(found.names, 3));
      },
      [](const remark::RanEagerly&) {
        return std::string(
            "Compiled code ran eagerly while it was captured, so its own kernels were not tested.");
      },
      [](const remark::OnlyOwnNorms&) {
        return std::string(
            "The unsharded side computes the norm of all gradients, and each rank only that of its "
            "own. No gradient was clipped, so if that norm is for clipping, try a lower limit.");
      },
      [](const remark::ReferenceLosesUpdates& found) {
        return fmt::format(
            "The unsharded side steps its weights in {}, which rounds away most of the update of "
            "{}. The sharded side keeps it, so the two will drift apart.",
            found.dtype, found.name);
      },
      [](const remark::OwnChoices& found) {
        return fmt::format(
            "In a plain run, where no choice follows a twin, {} is {} from its twin. That is what "
            "the near-ties can do.",
            found.tensor, relative_size(found.difference));
      },
      [](const remark::HeldToForms& found) {
        Strings names;
        for (const std::string& kernel : found.kernels) names.push_back(operator_text(kernel));
        return fmt::format(
            "The twins of {} come from wide forms. Each kernel was held to its form on the real "
            "inputs, where a factor of {} would have shown.",
            listed(names, 3), relative_size(found.sensitivity));
      },
      [](const remark::OtherSampling& found) {
        return fmt::format(
            "One side samples from another distribution than the other's log-probabilities have: "
            "{}.",
            finding_for(found.cause).evidence);
      },
      [](const remark::OnlyPrompts& /*found*/) {
        return std::string(
            "The two samplers part at their first token, so only the prompts were compared. To "
            "test decoding too, sample greedily, or have one side score the other's tokens.");
      },
      [](const remark::CachedPrefix& found) {
        return fmt::format(
            "The {} side used a prefix that it had cached before the capture, and that has no "
            "twins. For a finer test, turn prefix caching off.",
            kSideNames[found.side]);
      },
      [](const remark::OnlyForward& found) {
        return fmt::format(
            "Only the {} side trains, so only the forward passes of its first step were compared.",
            kSideNames[found.trainer]);
      },
      [](const remark::SameMasks&) {
        return std::string(
            "Ranks with other samples draw the same masks. To vary them, seed each data-parallel "
            "rank with a number of its own.");
      },
      [](const remark::BothRoundIntegers&) {
        return std::string(
            "Both sides round whole numbers to others, and use them as indices or counts. Keep "
            "them in an integer dtype.");
      },
      [](const remark::OtherFormulas& found) {
        return fmt::format(
            "Only the end results judge {}, whose tensors do not fit the formula of a plain linear "
            "or "
            "norm layer.",
            listed(found.layers, 3));
      }};
  return std::visit(text_of, remark);
}

}  // namespace shardiff
