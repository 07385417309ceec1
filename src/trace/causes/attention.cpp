// Compares what some wrong tokens' queries saw on the two sides.
#include <cmath>
#include <numeric>

#include "attended_keys.hpp"
#include "hypotheses.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kSampledTokens = 8;
constexpr std::size_t kSampledHeads = 16;
constexpr std::size_t kKeysForOffset = 64;
constexpr Index kLargestOffset = 1 << 17;

std::vector<Index> all_up_to(Index count) {
  std::vector<Index> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// A vote among a few tokens makes a cause likely, and does not recompute the result.
StepCause voted(Cause cause, why::Any evidence) {
  return {cause, Basis::allowed, std::move(evidence)};
}

bool has_offset(const StepCause& cause) {
  const auto* rotation = std::get_if<why::OtherRotation>(&cause.evidence);
  return rotation != nullptr && rotation->offset;
}

// Says what is wrong with the keys that one query attends to.
class AttendedKeysTest {
 public:
  AttendedKeysTest(const KeyFinder& finder, const AttendedKeys& attended, double noise)
      : finder_(finder), keys_(attended), own_(attended.own), noise_(noise) {}

  [[nodiscard]] std::optional<StepCause> cause() const {
    if (keys_.rotation.has_other_pairs) return other_pairs();
    if (keys_.sees_the_same()) return keys_.differing.empty() ? scale() : scores();
    if (keys_.extra.empty() || !keys_.agreeing.empty() || !keys_.differing.empty()) return mask();
    const HeadVector value = keys_.extra.front().value();
    const auto origin = finder_.with_value(value);
    if (!origin) return std::nullopt;
    const auto is_own_head = [&](const HeadSlot& each) { return each.head == own_.key_head(); };
    return finder_.with_value(value, is_own_head) ? mask() : other_head(true, *origin);
  }

 private:
  [[nodiscard]] StepCause other_head(bool of_values, const HeadSlot& origin) const {
    return voted(Cause::head_mapping,
                 why::OtherHead{of_values, own_.head, {origin.head, own_.key_head()}});
  }

  // No rotation turns the first key, while another order of features would change it too.
  [[nodiscard]] std::optional<StepCause> other_pairs() const {
    const auto is_rotated = [&](const std::array<HeadSlot, 2>& pair) {
      const auto [own, theirs] = std::pair(pair[0].key(), pair[1].key());
      return pair[0].token == 0 ? finder_.are_equal(own, theirs)
                                : finder_.have_same_length(own, theirs);
    };
    if (!keys_.sees_the_same() || keys_.differing.size() < 2 ||
        !std::ranges::all_of(keys_.differing, is_rotated))
      return std::nullopt;
    return voted(Cause::wrong_positions, why::OtherRotation{.has_other_pairs = true});
  }

  [[nodiscard]] std::optional<StepCause> mask() const {
    std::set<Index> wanted;
    for (const auto* pairs : {&keys_.agreeing, &keys_.differing}) {
      for (const auto& pair : *pairs) wanted.insert(pair[0].token);
    }
    for (const auto& [own, theirs] : keys_.differing) {
      if (!rotation_between(own.key(), theirs.key(), noise_)) return other_key(theirs);
    }
    std::set<Index> seen = wanted;
    for (const HeadSlot& key : keys_.missing) wanted.insert(key.token);
    Index elsewhere = 0;
    Index unknown = 0;
    for (const HeadSlot& key : keys_.extra) {
      const auto has_this_key = [&](const HeadSlot& each) {
        return rotation_between(each.key(), key.key(), noise_).has_value();
      };
      const bool is_known = finder_.with_value(key.value()).has_value();
      if (is_known && !finder_.with_value(key.value(), has_this_key)) return other_key(key);
      const auto origin = finder_.in_line_of(own_, key);
      if (!origin || !seen.insert(origin->token).second) ++(is_known ? elsewhere : unknown);
    }
    // Values that are wrong in themselves look like some keys missing, and as many unknown ones.
    if (unknown > 0 && !keys_.missing.empty()) return std::nullopt;
    const AttentionCall& call = own_.in->call;
    const Index sequence = call.first_sequence + own_.sequence;
    const bool has_others = sequence > 0 || call.queries.extent(0) > 1;
    return voted(Cause::wrong_mask,
                 why::OtherKeys{own_.token,
                                has_others ? std::optional(sequence) : std::nullopt,
                                {seen, wanted},
                                elsewhere,
                                unknown});
  }

  [[nodiscard]] std::optional<StepCause> scale() const {
    if (keys_.agreeing.size() < 2) return std::nullopt;
    const auto gain = [](const HeadSlot& query, const HeadSlot& key) {
      return key.in->call.scale * length_of(query.query()) * length_of(key.key());
    };
    const auto factor_of = [&](const auto& pair) {
      return gain(keys_.theirs, pair[1]) / gain(own_, pair[0]);
    };
    const double factor = factor_of(keys_.agreeing.front());
    const bool is_one_factor = std::ranges::all_of(keys_.agreeing, [&](const auto& pair) {
      return std::abs((factor_of(pair) / factor) - 1) <= noise_;
    });
    if (!is_one_factor || std::abs(factor - 1) <= noise_) return std::nullopt;
    return voted(Cause::wrong_scale, why::Scaled{why::Scaled::What::scores, factor});
  }

  [[nodiscard]] std::optional<StepCause> other_key(const HeadSlot& key) const {
    const auto origin = finder_.with_key(key.key());
    if (!origin) return std::nullopt;
    if (origin->head != own_.key_head()) return other_head(false, *origin);
    return voted(Cause::shard_order, why::Reordered{why::Reordered::What::keys});
  }

  [[nodiscard]] std::optional<StepCause> scores() const {
    const Rotation& turn = keys_.rotation;
    std::map<Index, Index> offsets;
    bool all_turn_alike = true;
    double largest_change = 0;
    const std::size_t stride = (keys_.differing.size() / kKeysForOffset) + 1;
    for (std::size_t number = 0; const auto& [own, theirs] : keys_.differing) {
      const auto rotation = rotation_between(own.key(), theirs.key(), noise_);
      if (!rotation) return other_key(theirs);
      const auto offset = number++ % stride == 0 ? rotation->offset(kLargestOffset) : std::nullopt;
      if (offset && *offset != 0) ++offsets[*offset];
      all_turn_alike = all_turn_alike && std::abs(rotation->angle - turn.angle) <=
                                             rotation->precision + turn.precision;
      largest_change =
          std::max(largest_change, std::abs(cosine_of(own_.query(), own.key()) -
                                            cosine_of(keys_.theirs.query(), theirs.key())));
    }
    // Moving every position alike changes the scores only by the rounding of the table.
    if (all_turn_alike && largest_change <= std::max(noise_, kRoundedRotation)) return std::nullopt;
    const Index of_query = turn.offset(kLargestOffset).value_or(0);
    if (all_turn_alike || (of_query == 0 && offsets.empty()))
      return voted(Cause::wrong_positions, why::OtherRotation{});
    const Index offset = of_query != 0 ? of_query : commonest(offsets).first;
    return voted(Cause::wrong_positions, why::OtherRotation{offset, of_query != 0});
  }

  const KeyFinder& finder_;
  const AttendedKeys& keys_;
  const HeadSlot& own_;
  double noise_;
};

// The tokens whose rows are wrong, numbered through all sequences. Nothing if the value's rows are
// not those of the queries.
std::optional<std::vector<Index>> wrong_tokens(const DiagnosisContext& context, Index value,
                                               const AttentionCall& call) {
  const StepValue& own = context.matcher.reference.values[value];
  const Index sequences = call.queries.extent(0);
  const Index length = call.queries.extent(2);
  std::vector<Index> rows = context.statuses.missing_rows(value);
  if (rows.empty() || std::ssize(own.rows) != sequences * length) return std::nullopt;
  if (own.shape.size() == 3 && own.shape[0] != sequences) {
    for (Index& row : rows) row = (row % sequences * length) + (row / sequences);
  }
  return rows;
}

std::optional<StepCause> test_in_order(const DiagnosisContext& context, Index value,
                                       const AttentionCall& call, FeatureOrder order) {
  const Matcher& matcher = context.matcher;
  const std::string& module = matcher.reference.calls[call.call].module;
  KeyFinder::Calls own;
  KeyFinder::Calls theirs;
  for (const auto& each : matcher.reference.attentions) {
    if (each.call == call.call) own.push_back(&each);
  }
  for (const auto& each : matcher.candidate.attentions) {
    // Another implementation may have no module of its own for attention.
    const std::string& other = matcher.candidate.calls[each.call].module;
    if (each.step == call.step &&
        (is_inside(other, module) ||
         (matcher.candidate.is_other_implementation && is_inside(module, other))))
      theirs.push_back(&each);
  }
  const double noise =
      std::clamp(matcher.match_of(value).limit, kStoredHeadNoise, kLargestHeadNoise);
  const KeyFinder finder(own, theirs, noise, order);

  std::map<Cause, Index> votes;  // one from each token
  std::map<Cause, StepCause> examples;
  Index sampled = 0;
  bool all_are_wrong = true;
  const Progress progress;
  const auto calls = spread_over(all_up_to(std::ssize(own)), kSampledTokens / 2);
  for (const Index number : calls) {
    const AttentionOperands& operands = finder.own()[number];
    const Tensor& queries = operands.call.queries;
    const auto wrong = wrong_tokens(context, value, operands.call);
    all_are_wrong = all_are_wrong && wrong;
    const auto tokens = wrong.value_or(all_up_to(queries.extent(0) * queries.extent(2)));
    const auto sample = spread_over(tokens, wrong ? kSampledTokens : 2 * kSampledTokens);
    for (const Index token : sample) {
      progress.update("looking for the cause in attention: token", sampled++,
                      std::ssize(calls) * std::ssize(sample));
      for (const Index head : spread_over(all_up_to(queries.extent(1)), kSampledHeads)) {
        const auto attended =
            finder.keys_of({&operands, token / queries.extent(2), head, token % queries.extent(2)});
        const auto finding =
            attended ? AttendedKeysTest(finder, *attended, noise).cause() : std::nullopt;
        if (!finding) continue;
        ++votes[finding->cause];
        // With noise, some queries show their offset and others do not.
        const auto [example, is_new] = examples.emplace(finding->cause, *finding);
        if (!is_new && !has_offset(example->second) && has_offset(*finding))
          example->second = *finding;
        break;
      }
    }
  }
  // A cause must account for the wrong tokens, and not for a few of them only.
  if (votes.empty() || commonest(votes).second * (all_are_wrong ? 2 : 8) < sampled)
    return std::nullopt;
  return examples.at(commonest(votes).first);
}

std::optional<StepCause> test_attention(const DiagnosisContext& context, Index value,
                                        const AttentionCall& call) {
  auto cause = test_in_order(context, value, call, FeatureOrder::same);
  for (const FeatureOrder order : {FeatureOrder::neighbours, FeatureOrder::halves}) {
    if (!cause && context.matcher.candidate.is_other_implementation)
      cause = test_in_order(context, value, call, order);
  }
  return cause;
}

}  // namespace

std::optional<StepCause> attention_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (!culprit.value) return std::nullopt;
  const Index value = *culprit.value;
  const std::string& module = culprit.fault.place.module;
  const StepGraph& graph = context.matcher.reference;
  const StepValue& own = graph.values[value];
  const AttentionCall* before = nullptr;
  const AttentionCall* after = nullptr;
  for (const auto& call : graph.attentions) {
    if (call.step != own.step || graph.calls[call.call].rank != own.rank) continue;
    if (call.after <= value) before = &call;
    if (call.after > value && after == nullptr) after = &call;
  }
  if (before != nullptr && is_inside(graph.calls[before->call].module, module)) {
    if (auto finding = test_attention(context, value, *before)) return finding;
  }
  if (after == nullptr) return std::nullopt;
  // The scores show early if the softmax is a module, and so does a wrong table of rotations.
  const auto is_own = [&](const auto& each) { return owner_of(each.name) == graph.module_of(own); };
  const bool is_under_way = graph.calls[own.call].parent == after->call &&
                            std::ranges::none_of(context.parameters, is_own);
  auto finding = test_attention(context, value, *after);
  return finding && (is_under_way || finding->cause == Cause::wrong_positions) ? finding
                                                                               : std::nullopt;
}

}  // namespace shardiff
