// Compares what some wrong tokens' queries saw on the two sides.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/progress.hpp"
#include "sights.hpp"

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

std::string query_text(const HeadSlot& query) {
  const AttentionCall& call = query.in->call;
  const Index sequence = call.first_sequence + query.sequence;
  const bool has_others = sequence > 0 || call.queries.extent(0) > 1;
  return fmt::format("query {}{}", query.token,
                     has_others ? fmt::format(" of sequence {}", sequence) : "");
}

// Says what is wrong with one query's sights.
class SightTest {
 public:
  SightTest(const SightFinder& finder, const Sights& sights, double noise)
      : finder_(finder), sights_(sights), own_(sights.own), noise_(noise) {}

  [[nodiscard]] std::optional<Finding> cause() const {
    if (sights_.sees_the_same()) return sights_.differing.empty() ? scale() : scores();
    if (sights_.extra.empty() || !sights_.agreeing.empty() || !sights_.differing.empty())
      return mask();
    const HeadVector value = sights_.extra.front().value();
    const auto origin = finder_.with_value(value);
    if (!origin) return std::nullopt;
    const auto is_own_head = [&](const HeadSlot& each) { return each.head == own_.key_head(); };
    return finder_.with_value(value, is_own_head) ? mask() : other_head("values", *origin);
  }

 private:
  [[nodiscard]] Finding other_head(const char* what, const HeadSlot& origin) const {
    return {Cause::head_mapping,
            fmt::format("query head {} reads the {} of head {}, and in the reference those of "
                        "head {}",
                        own_.head, what, origin.head, own_.key_head())};
  }

  [[nodiscard]] std::optional<Finding> mask() const {
    std::set<Index> wanted;
    for (const auto* pairs : {&sights_.agreeing, &sights_.differing}) {
      for (const auto& pair : *pairs) wanted.insert(pair[0].token);
    }
    for (const auto& [own, theirs] : sights_.differing) {
      if (!rotation_between(own.key(), theirs.key(), noise_)) return other_key(theirs);
    }
    std::set<Index> seen = wanted;
    for (const HeadSlot& key : sights_.missing) wanted.insert(key.token);
    Index elsewhere = 0;
    Index unknown = 0;
    for (const HeadSlot& key : sights_.extra) {
      const auto has_this_key = [&](const HeadSlot& each) {
        return rotation_between(each.key(), key.key(), noise_).has_value();
      };
      const bool is_known = finder_.with_value(key.value()).has_value();
      if (is_known && !finder_.with_value(key.value(), has_this_key)) return other_key(key);
      const auto origin = finder_.in_line_of(own_, key);
      if (!origin || !seen.insert(origin->token).second) ++(is_known ? elsewhere : unknown);
    }
    // Values that are wrong in themselves look like some keys missing, and as many unknown ones.
    if (unknown > 0 && !sights_.missing.empty()) return std::nullopt;
    const auto keys_text = [](const std::set<Index>& keys) {
      return keys.empty() ? "no key" : runs_text("key", keys, 0);
    };
    std::string text = fmt::format("{} sees {}", query_text(own_), keys_text(seen));
    if (elsewhere > 0) text += fmt::format(" and {} of other sequences", elsewhere);
    if (unknown > 0)
      text += fmt::format(" and {} that the reference lacks, such as padding", unknown);
    return Finding{Cause::wrong_mask,
                   fmt::format("{}. In the reference it sees {}", text, keys_text(wanted))};
  }

  [[nodiscard]] std::optional<Finding> scale() const {
    if (sights_.agreeing.size() < 2) return std::nullopt;
    const auto gain = [](const HeadSlot& query, const HeadSlot& key) {
      return key.in->call.scale * length_of(query.query()) * length_of(key.key());
    };
    const auto factor_of = [&](const auto& pair) {
      return gain(sights_.theirs, pair[1]) / gain(own_, pair[0]);
    };
    const double factor = factor_of(sights_.agreeing.front());
    const bool is_one_factor = std::ranges::all_of(sights_.agreeing, [&](const auto& pair) {
      return std::abs((factor_of(pair) / factor) - 1) <= noise_;
    });
    if (!is_one_factor || std::abs(factor - 1) <= noise_) return std::nullopt;
    return Finding{
        Cause::wrong_scale,
        fmt::format("its scores before the softmax are {:.6g} times the reference's", factor),
        {{"factor", factor}},
        "Scale the scores alike on both sides: by the size of one head, which sharding does not "
        "change."};
  }

  [[nodiscard]] std::optional<Finding> other_key(const HeadSlot& key) const {
    const auto origin = finder_.with_key(key.key());
    if (!origin) return std::nullopt;
    if (origin->head != own_.key_head()) return other_head("keys", *origin);
    return Finding{Cause::shard_order, "its keys and its values are in different orders"};
  }

  [[nodiscard]] std::optional<Finding> scores() const {
    const Rotation& turn = sights_.rotation;
    std::map<Index, Index> offsets;
    bool all_turn_alike = true;
    double largest_change = 0;
    const std::size_t stride = (sights_.differing.size() / kKeysForOffset) + 1;
    for (std::size_t number = 0; const auto& [own, theirs] : sights_.differing) {
      const auto rotation = rotation_between(own.key(), theirs.key(), noise_);
      if (!rotation) return other_key(theirs);
      const auto offset = number++ % stride == 0 ? rotation->offset(kLargestOffset) : std::nullopt;
      if (offset && *offset != 0) ++offsets[*offset];
      all_turn_alike = all_turn_alike && std::abs(rotation->angle - turn.angle) <=
                                             rotation->precision + turn.precision;
      largest_change =
          std::max(largest_change, std::abs(cosine_of(own_.query(), own.key()) -
                                            cosine_of(sights_.theirs.query(), theirs.key())));
    }
    // Moving every position alike changes the scores only by the rounding of the table.
    if (all_turn_alike && largest_change <= std::max(noise_, kRoundedRotation)) return std::nullopt;
    const Index of_query = turn.offset(kLargestOffset).value_or(0);
    if (all_turn_alike || (of_query == 0 && offsets.empty()))
      return Finding{Cause::wrong_positions,
                     "its queries and keys match the reference's, rotated by other angles",
                     {},
                     "Give both sides the same positions, and the same base and scaling for the "
                     "rotary embedding."};
    const Index offset = of_query != 0 ? of_query : commonest(offsets).first;
    return Finding{Cause::wrong_positions,
                   fmt::format("the {} match the reference's, rotated {}{}",
                               of_query != 0 ? "queries" : "keys", offset_text(offset),
                               of_query != 0 ? ", and not all keys are" : ""),
                   {{"offset", static_cast<double>(offset)}}};
  }

  const SightFinder& finder_;
  const Sights& sights_;
  const HeadSlot& own_;
  double noise_;
};

// The tokens whose rows are wrong, numbered through all sequences. Nothing if the value's rows are
// not those of the queries.
std::optional<std::vector<Index>> wrong_tokens(const Scene& scene, Index value,
                                               const AttentionCall& call) {
  const StepValue& own = scene.matcher.reference.values[value];
  const Index sequences = call.queries.extent(0);
  const Index length = call.queries.extent(2);
  std::vector<Index> rows = scene.standings.missing_rows(value);
  if (rows.empty() || std::ssize(own.rows) != sequences * length) return std::nullopt;
  if (own.shape.size() == 3 && own.shape[0] != sequences) {
    for (Index& row : rows) row = (row % sequences * length) + (row / sequences);
  }
  return rows;
}

std::optional<Finding> test_attention(const Scene& scene, Index value, const AttentionCall& call) {
  const Matcher& matcher = scene.matcher;
  const std::string& module = matcher.reference.calls[call.call].module;
  SightFinder::Calls own;
  SightFinder::Calls theirs;
  for (const auto& each : matcher.reference.attentions) {
    if (each.call == call.call) own.push_back(&each);
  }
  for (const auto& each : matcher.candidate.attentions) {
    if (each.step == call.step && is_inside(matcher.candidate.calls[each.call].module, module))
      theirs.push_back(&each);
  }
  const double noise =
      std::clamp(matcher.match_of(value).limit, kStoredHeadNoise, kLargestHeadNoise);
  const SightFinder finder(own, theirs, noise);

  std::map<Cause, Index> votes;  // one from each token
  std::map<Cause, Finding> examples;
  Index sampled = 0;
  bool all_are_wrong = true;
  const Progress progress;
  const auto calls = spread_over(all_up_to(std::ssize(own)), kSampledTokens / 2);
  for (const Index number : calls) {
    const AttentionOperands& operands = finder.own()[number];
    const Tensor& queries = operands.call.queries;
    const auto wrong = wrong_tokens(scene, value, operands.call);
    all_are_wrong = all_are_wrong && wrong;
    const auto tokens = wrong.value_or(all_up_to(queries.extent(0) * queries.extent(2)));
    const auto sample = spread_over(tokens, wrong ? kSampledTokens : 2 * kSampledTokens);
    for (const Index token : sample) {
      progress.update("looking for the cause in attention: token", sampled++,
                      std::ssize(calls) * std::ssize(sample));
      for (const Index head : spread_over(all_up_to(queries.extent(1)), kSampledHeads)) {
        const auto sights = finder.sights_of(
            {&operands, token / queries.extent(2), head, token % queries.extent(2)});
        const auto finding = sights ? SightTest(finder, *sights, noise).cause() : std::nullopt;
        if (!finding) continue;
        ++votes[finding->cause];
        // With noise, some queries show their offset and others do not.
        const auto [example, is_new] = examples.emplace(finding->cause, *finding);
        if (!is_new && example->second.fit.size() < finding->fit.size()) example->second = *finding;
        break;
      }
    }
  }
  // A cause must account for the wrong tokens, and not for a few of them only.
  if (votes.empty() || commonest(votes).second * (all_are_wrong ? 2 : 8) < sampled)
    return std::nullopt;
  return examples.at(commonest(votes).first);
}

}  // namespace

std::optional<Finding> attention_cause(const Scene& scene, Index value, const std::string& module) {
  const Steps& steps = scene.matcher.reference;
  const StepValue& own = steps.values[value];
  const AttentionCall* before = nullptr;
  const AttentionCall* after = nullptr;
  for (const auto& call : steps.attentions) {
    if (call.step != own.step || steps.calls[call.call].rank != own.rank) continue;
    if (call.after <= value) before = &call;
    if (call.after > value && after == nullptr) after = &call;
  }
  if (before != nullptr && is_inside(steps.calls[before->call].module, module)) {
    if (auto finding = test_attention(scene, value, *before)) return finding;
  }
  if (after == nullptr) return std::nullopt;
  // The scores show early if the softmax is a module, and so does a wrong table of rotations.
  const bool is_under_way = steps.calls[own.call].parent == after->call;
  auto finding = test_attention(scene, value, *after);
  return finding && (is_under_way || finding->cause == Cause::wrong_positions) ? finding
                                                                               : std::nullopt;
}

}  // namespace shardiff
