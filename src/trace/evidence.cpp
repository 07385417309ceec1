#include "evidence.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

void add_once(Strings& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

bool is_sharded(const SharedParameter& parameter) {
  return std::ranges::any_of(parameter.candidate.held, [&](const HeldPiece& each) {
    return static_cast<double>(each.piece->count) < parameter.reference.count;
  });
}

std::string_view remedy_for_loss(const std::string& what) {
  if (what.find("::") == std::string::npos)
    return "Switch that fused kernel or conversion off, or make it a custom_op with a "
           "shardiff.wide_form.";
  if (what.starts_with("c10d::"))
    return "Enter the capture on every rank, and send floats as floats.";
  return "Switch that kernel off, or give it a shardiff.wide_form.";
}

const char* remedy_for_unread(const std::string& why) {
  if (why == "flat")
    return "The optimizer has tensors in which the parameters were not found. Use a learning rate "
           "above zero, and copy the result back before the capture ends.";
  if (why == "scattered")
    return "Megatron's distributed optimizer reduces only each rank's part of it. Call "
           "optimizer.step() before the capture ends.";
  if (why == "freed")
    return "It was cleared or moved before an optimizer got it. End the capture before "
           "zero_grad(), or turn offloading off. With DeepSpeed, capture engine.step() too.";
  return "It has another shape or placement than its parameter had at the start, or is offloaded. "
         "Begin and end the capture while the parameters are sharded.";
}

}  // namespace

void add_unpaired(const Starts& starts, StepJudgement& judgement) {
  for (const std::size_t side : {0U, 1U}) {
    const Strings& names = starts.unpaired[side];
    if (names.empty()) continue;
    judgement.missing.push_back(
        {fmt::format("{} ({}) {} in the {} capture only", counted(std::ssize(names), "parameter"),
                     listed(names, 3), names.size() == 1 ? "is" : "are", kSideNames[side]),
         "If the other calls them otherwise, rename them: --rename OLD=NEW for record, rename= for "
         "capture(). If they are offloaded, turn that off. --only or only= leaves them out."});
  }
  Strings buffers;
  Strings parameters;
  for (const auto& parameter : starts.shared) {
    if (parameter.adds_up) continue;
    const auto has = [&](const char* kind) {
      return std::ranges::any_of(judgement.results, [&](const EndResult& result) {
        return result.name == parameter.name && result.kind == kind;
      });
    };
    if (parameter.is_buffer) {
      buffers.push_back(parameter.name);
    } else if (!has("gradient") || judgement.updates.total > 0) {
      parameters.push_back(parameter.name);
    }
  }
  if (!parameters.empty()) {
    judgement.missing.push_back(
        {fmt::format("The ranks' pieces of {} do not add up to the reference's size",
                     listed(parameters, 3)),
         "Capture every rank that holds a piece, and pad with zeros or on both sides."});
  }
  if (!buffers.empty())
    judgement.notes.push_back(fmt::format(
        "Buffers of other sizes on the two sides were not compared: {}.", listed(buffers, 3)));
}

// A zero bias is the same however many ranks add it, and a zero matrix hides what feeds it. Other
// zero vectors, such as a norm's bias, are in nearly every model and hide little.
void add_zero_starts(const Starts& starts, StepJudgement& judgement) {
  if (judgement.steps != 1 || !is_pass(judgement.verdict)) return;
  std::set<std::string> sharded_modules;
  for (const auto& parameter : starts.shared) {
    if (is_sharded(parameter)) sharded_modules.insert(owner_of(parameter.name));
  }
  Strings names;
  for (const auto& parameter : starts.shared) {
    if (parameter.is_buffer || parameter.reference.held.empty() || parameter.reference.count == 0 ||
        parameter.reference.sums.totals.magnitudes != 0)
      continue;
    if (parameter.reference.held.front().piece->shape.size() > 1 ||
        (!is_sharded(parameter) && sharded_modules.contains(owner_of(parameter.name))))
      names.push_back(parameter.name);
  }
  if (!names.empty())
    judgement.notes.push_back(fmt::format(
        "{} began as zero, which can hide a fault in the first step, such as a bias that every "
        "rank adds. Capture two steps: record --steps 2.",
        listed(names, 2)));
}

void add_unread(const Matcher& matcher, StepJudgement& judgement) {
  for (const std::size_t side : {0U, 1U}) {
    std::map<std::string, std::set<std::string>> by_reason;
    for (const auto& unread : (side == 0 ? matcher.reference : matcher.candidate).unread)
      by_reason[unread.why].insert(unread.name);
    for (const auto& [why, names] : by_reason) {
      judgement.missing.push_back(
          {fmt::format("The {} of {} could not be read in the {} capture",
                       why == "update" ? "update" : "gradient",
                       listed({names.begin(), names.end()}, 3), kSideNames[side]),
           remedy_for_unread(why)});
    }
  }
}

void add_lost_twins(const Matcher& matcher, StepJudgement& judgement) {
  for (const std::size_t side : {0U, 1U}) {
    const Steps& steps = side == 0 ? matcher.reference : matcher.candidate;
    const NoiseSources& sources = side == 0 ? matcher.reference_sources : matcher.candidate_sources;
    std::map<std::string, Strings> modules;
    for (const auto& event : steps.events) {
      if (sources.brings_rounding(event))
        add_once(modules[event.what],
                 event.module ? shown_name(*event.module) : "outside the model");
    }
    for (const auto& [what, places] : modules)
      judgement.lost_twins.push_back({kSideNames[side], what, places});
  }
  if (judgement.sensitivity <= kTwinGrowth * kTwinLimit) return;
  for (const auto& lost : judgement.lost_twins) {
    judgement.notes.push_back(fmt::format(
        "On the {} side, rounding entered the twins through {} ({}). From there on, only "
        "differences above {:.1g} are sure to be found. {}",
        lost.side, lost.what, listed(lost.modules, 2), judgement.sensitivity,
        lost.what.starts_with("a number")
            ? "Make it with torch.tensor(), after the capture has begun."
            : remedy_for_loss(lost.what)));
  }
}

void add_outside(const Matcher& matcher, StepJudgement& judgement) {
  std::set<std::string> classes = matcher.reference.outside;
  classes.insert(matcher.candidate.outside.begin(), matcher.candidate.outside.end());
  if (classes.empty()) return;
  judgement.missing.push_back(
      {fmt::format("The script also ran {}, outside the model that was captured",
                   listed({classes.begin(), classes.end()}, 3)),
       "Choose the model with record's --model CLASS, or put its parts into one nn.Module."});
}

void add_near_ties(const Matcher& matcher, StepJudgement& judgement) {
  Strings places;
  for (const Steps* steps : {&matcher.reference, &matcher.candidate}) {
    for (const auto& event : steps->events) {
      if (event.kind != StepEvent::Kind::near_tie) continue;
      judgement.near_ties += event.count;
      add_once(places, event.module ? shown_name(*event.module) : "outside the model");
    }
  }
  if (places.empty() || is_fault(judgement.verdict)) return;
  Finding finding{
      Cause::near_tie,
      fmt::format("rounding would have changed {}, which followed the twins in this "
                  "capture. In plain training, the two runs can choose differently there",
                  counted(judgement.near_ties, "choice")),
      {{"count", static_cast<double>(judgement.near_ties)}}};
  finding.basis = Basis::recomputed;
  finding.side = "both";
  finding.layer = places.front();
  finding.tensors = places;
  judgement.causes.push_back(std::move(finding));
}

Compared module_coverage(const Matcher& matcher,
                         const std::function<bool(const std::string&)>& is_wanted) {
  std::map<std::string, bool> compared;
  for (Index number = 0; const auto& value : matcher.reference.values) {
    const Match& match = matcher.match_of(number++);
    const std::string& module = matcher.reference.module_of(value);
    if (value.role == StepValue::Role::output && is_wanted(module))
      compared[module] |= match.comparable;
  }
  return {std::ranges::count_if(compared, [](const auto& entry) { return entry.second; }),
          std::ssize(compared)};
}

}  // namespace shardiff
