#include <algorithm>
#include <ranges>

#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

void add_once(std::vector<std::optional<std::string>>& names,
              const std::optional<std::string>& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

void add_unpaired(const Starts& starts, StepJudgement& judgement) {
  for (const std::size_t side : {0U, 1U}) {
    const Strings& names = starts.unpaired[side];
    if (!names.empty()) judgement.gaps.emplace_back(gap::UnpairedParameters{side, names});
  }
  Strings buffers;
  Strings parameters;
  for (const auto& parameter : starts.shared) {
    if (parameter.adds_up && !(parameter.may_follow_batch && parameter.comparison.is_wrong()))
      continue;
    const auto has = [&](ResultKind kind) {
      return std::ranges::any_of(judgement.results, [&](const EndResult& result) {
        return result.name == parameter.name && result.kind == kind;
      });
    };
    if (parameter.is_buffer) {
      buffers.push_back(parameter.name);
    } else if (!has(ResultKind::gradient) || judgement.updates.total > 0) {
      parameters.push_back(parameter.name);
    }
  }
  if (!parameters.empty()) judgement.gaps.emplace_back(gap::OtherSizes{parameters});
  if (!buffers.empty()) judgement.remarks.emplace_back(remark::OtherBuffers{buffers});
}

void add_unread(const Matcher& matcher, StepJudgement& judgement) {
  for (const std::size_t side : {kReference, kCandidate}) {
    std::map<UnreadEnd::Why, std::set<std::string>> by_reason;
    for (const auto& unread : matcher.side(side).unread) by_reason[unread.why].insert(unread.name);
    for (const auto& [why, names] : by_reason)
      judgement.gaps.emplace_back(gap::Unread{side, why, {names.begin(), names.end()}});
  }
  std::set<std::string> classes = matcher.reference.outside;
  classes.insert(matcher.candidate.outside.begin(), matcher.candidate.outside.end());
  if (!classes.empty())
    judgement.gaps.emplace_back(gap::OutsideModel{{classes.begin(), classes.end()}});
}

// Lost twins and near-ties.
void add_events(const Matcher& matcher, StepJudgement& judgement) {
  const auto has = [&](std::size_t side, StepEvent::Kind kind) {
    return std::ranges::count(matcher.side(side).events, kind, &StepEvent::kind) > 0;
  };
  if (has(kReference, StepEvent::Kind::rounded_integer) &&
      has(kCandidate, StepEvent::Kind::rounded_integer))
    judgement.remarks.emplace_back(remark::BothRoundIntegers{});
  for (const std::size_t side : {kReference, kCandidate}) {
    std::map<std::pair<std::string, std::optional<SourceFrame>>, TwinLoss> losses;
    for (const auto& event : matcher.side(side).events) {
      if (matcher.noise(side).brings_rounding(event)) {
        TwinLoss loss{side,        event.kind, event.what,   {},
                      event.dtype, {},         event.reason, event.rounding};
        if (const auto frames = matcher.side(side).frames_of(event.stack.value_or(0));
            !frames.empty())
          loss.line = frames.front();
        add_once(losses.try_emplace({event.what, loss.line}, loss).first->second.modules,
                 event.module);
      } else if (event.kind == StepEvent::Kind::near_tie) {
        judgement.near_ties.count += event.count;
        add_once(judgement.near_ties.modules, event.module);
      }
    }
    for (const auto& [what, loss] : losses) judgement.lost_twins.push_back(loss);
  }
}

// Two samplers may part at once. A side that only scores was meant to have the other's tokens.
void add_tokens(const SharedTokens& tokens, StepJudgement& judgement) {
  if (tokens.lacking_sequences > 0)
    judgement.gaps.emplace_back(gap::OtherPrompts{tokens.lacking_sequences});
  if (!tokens.lacks_decoded[kReference] && !tokens.lacks_decoded[kCandidate]) return;
  if (tokens.both_sample) {
    judgement.remarks.emplace_back(remark::OnlyPrompts{});
  } else {
    const std::size_t side = tokens.lacks_decoded[kCandidate] ? kCandidate : kReference;
    judgement.gaps.emplace_back(gap::UntestedDecoding{side});
  }
}

}  // namespace

void add_coverage(const Matcher& matcher, const Starts& starts, const StepOptions& options,
                  StepJudgement& judgement) {
  add_unpaired(starts, judgement);
  add_unread(matcher, judgement);
  add_events(matcher, judgement);
  if (judgement.tokens && !judgement.fault) add_tokens(*judgement.tokens, judgement);
  for (const std::size_t side : {kReference, kCandidate}) {
    if (matcher.side(side).has_cached_prefix)
      judgement.remarks.emplace_back(remark::CachedPrefix{side});
  }
  std::map<std::string, bool> compared;
  for (Index number = 0; const auto& value : matcher.reference.values) {
    const Match& match = matcher.match_of(number++);
    const std::string& module = matcher.reference.module_of(value);
    if (value.role == StepValue::Role::output && options.is_wanted(module))
      compared[module] |= match.comparable;
  }
  judgement.modules = {std::ranges::count(compared | std::views::values, true),
                       std::ssize(compared)};
}

}  // namespace shardiff
