// What a report adds for two implementations of one model, and for runs that generate.
#include <fmt/ranges.h>

#include <algorithm>

#include "describe.hpp"

namespace shardiff {
namespace {

constexpr std::array kOperatorKinds{
    "the output layer",    "the other linear layers",         "attention",
    "the norms",           "the residual additions",          "the rotary embedding",
    "the sums over ranks", "the other element-wise operators"};

std::string how_text(const PairedWeights& entry) {
  Strings words;
  for (const auto how : entry.how) words.push_back(word_for(how));
  return joined(words, ", ") + (entry.order.empty() ? "" : ": " + entry.order);
}

std::string in_any_layer(const std::string& name) {
  Strings parts = split(name, '.');
  std::ranges::replace_if(
      parts, [](const auto& part) { return to_integer(part).has_value(); }, "*");
  return joined(parts, ".");
}

// Each layer's are alike, so the text has one of each.
void describe_mapping(const std::vector<PairedWeights>& mapping, Document& document) {
  Table all{"Parameters, paired by their values", {"unsharded", "sharded", "how"}, {}, true};
  std::set<std::pair<std::string, std::string>> kinds;
  for (const PairedWeights& entry : mapping) {
    all.rows.push_back({listed(entry.names[0], 4), listed(entry.names[1], 4), how_text(entry)});
    const std::string own = in_any_layer(entry.name);
    const std::string theirs = in_any_layer(listed(entry.names[1], 2));
    const auto changes_layout = [](PairedWeights::How how) {
      return how < PairedWeights::How::by_use;
    };
    if (std::ranges::any_of(entry.how, changes_layout) && kinds.emplace(own, theirs).second &&
        kinds.size() <= 4)
      document.statements.push_back(
          {"Paired", fmt::format("{} is {} ({}).", own, theirs, how_text(entry))});
  }
  document.statements.push_back(
      {"Paired",
       fmt::format("By their values, not their names: {} of parameters. --json lists them.",
                   counted(std::ssize(mapping), "group"))});
  document.tables.push_back(std::move(all));
}

std::string tokens_text(const SharedTokens& tokens) {
  std::string text =
      fmt::format("Both sides had {} in the same context, and return results for {}.",
                  counted(tokens.shared, "token"), tokens.results);
  if (tokens.own[0] + tokens.own[1] > 0)
    text += fmt::format(
        " {} of the unsharded side and {} of the sharded one are their own, and were left out.",
        tokens.own[0], tokens.own[1]);
  return text;
}

std::string flips_text(const std::vector<RouterFlips>& flips) {
  Strings places;
  for (const RouterFlips& each : flips)
    places.push_back(fmt::format("{} in {} ({})", each.count, each.module, each.side));
  const auto& first = flips.front().first;
  const std::string example =
      first.empty()
          ? ""
          : fmt::format(" In pass {}, row {} would take expert {} in place of {}.",
                        first.front().pass, first.front().row, fmt::join(first.front().real, ", "),
                        fmt::join(first.front().twin, ", "));
  return fmt::format(
      "Rounding flips choices of experts: {}.{} Here both sides followed the twins, so flips come "
      "on top of these figures.",
      listed(places, 4), example);
}

void describe_gap(const LogProbabilityGap& gap, Document& document) {
  const auto add = [&](std::string text) {
    document.statements.push_back({"Gap", std::move(text)});
  };
  add(
      fmt::format("Over {}, the log-probabilities differ by {} on average, and by at most {}. The "
                  "KL divergence is {}.",
                  counted(gap.tokens, "token"), short_number(gap.mean, 2),
                  short_number(gap.largest, 2), short_number(gap.divergence, 2)));
  add(fmt::format(
      "{} to fp64: they are off by {} unsharded, and by {} sharded.",
      gap.nearer ? fmt::format("The {} side is nearer", *gap.nearer) : "Neither side is nearer",
      short_number(gap.errors[0], 2), short_number(gap.errors[1], 2)));
  Strings parts;
  for (const auto& [kind, share] : gap.shares)
    parts.push_back(
        fmt::format("{} ({:.0f}%)", kOperatorKinds[static_cast<std::size_t>(kind)], 100 * share));
  if (!parts.empty())
    add(
        fmt::format("The divergence comes from {}. Computing one in fp32 on both sides takes about "
                    "its share away.",
                    listed(parts, 4)));
  if (!gap.flips.empty()) add(flips_text(gap.flips));
}

}  // namespace

void describe_implementations(const StepEntry& step, Document& document) {
  if (step.log_probabilities) describe_gap(*step.log_probabilities, document);
  if (!step.mapping.empty()) describe_mapping(step.mapping, document);
  if (step.tokens) document.statements.push_back({"Tokens", tokens_text(*step.tokens)});
}

}  // namespace shardiff
