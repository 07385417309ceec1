#include "capture_account.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/mesh/join.hpp"

namespace shardiff {
namespace {

struct NamedCapture {
  Capture& capture;
  const char* side;
};

void add_missing_layers(const Strings& layers, std::string_view what, std::string remedy,
                        CaptureAccount& account) {
  if (layers.empty()) return;
  account.missing.push_back(
      {fmt::format("{} ({}) {}", counted(std::ssize(layers), "layer"), listed(layers, 3), what),
       std::move(remedy)});
}

// `which` is "The capture", or names its side. `wanted` says what the user did not leave out.
void add_own_gaps(const Capture& capture, std::string_view which, const auto& wanted,
                  CaptureAccount& account) {
  if (capture.incomplete) {
    account.missing.push_back({fmt::format("{} is incomplete: {}", which, capture.incomplete->what),
                               capture.incomplete->remedy});
  }
  Strings unseen;
  Strings without_gradients;
  for (const auto& layer : capture.unseen) {
    if (wanted(module_of(layer))) unseen.push_back(layer);
  }
  std::ranges::copy_if(capture.skipped, std::inserter(account.skipped, account.skipped.end()),
                       wanted);
  for (const auto& layer : capture.layers) {
    if (!wanted(module_of(layer.name))) continue;
    account.layers.insert(layer.name);
    if (capture.recomputed.contains(module_of(layer.name)) && !capture.incomplete &&
        chunks_of(capture.ranks, layer.prefix + "grad_output").empty())
      without_gradients.push_back(layer.name);
  }
  account.layers.insert(unseen.begin(), unseen.end());
  add_missing_layers(unseen, "had no weight that could be read",
                     "Turn offloading off, or leave them out with --only or only=.", account);
  add_missing_layers(without_gradients,
                     "got gradients in a second forward pass, which is not captured",
                     "Checkpoint with use_reentrant=False, or not at all.", account);
  for (const auto& [name, parameter] : capture.parameters) {
    if (!wanted(name.substr(0, name.rfind('.')))) continue;
    account.parameters[name] |= parameter.got_gradient;
  }
}

// The ranks that hold `owner` and not its gradient.
Strings ranks_lacking(const Capture& capture, const std::string& owner,
                      const std::string& gradient) {
  Strings ranks;
  for (std::size_t rank = 0; rank < capture.ranks.size(); ++rank) {
    if (capture.ranks[rank].contains(owner) && !capture.ranks[rank].contains(gradient))
      ranks.push_back(std::to_string(rank));
  }
  return ranks;
}

class GradientAccount {
 public:
  GradientAccount(const std::array<NamedCapture, 2>& sides, CaptureAccount& account)
      : sides_(sides), account_(account) {}

  void compare_layer(const Layer& layer) {
    // Without the output's gradient there are no others.
    if (!compare_gradient(layer, "output")) {
      for (const char* role : {"output", "input", "weight", "bias"})
        erase(layer.prefix + "grad_" + role);
      return;
    }
    for (const char* role : {"weight", "bias"}) {
      if (!compare_gradient(layer, role)) erase(layer.prefix + "grad_" + role);
    }
  }

  // Of any parameter it is known whether a gradient reached it, and whether .grad ended finite.
  void compare_parameters() {
    for (const auto& [name, got_gradient] : account_.parameters) {
      if (!got_gradient) continue;
      compare_parameter(name, sides_[0], sides_[1].capture);
      compare_parameter(name, sides_[1], sides_[0].capture);
    }
    add_missing_layers({unsure_.begin(), unsure_.end()},
                       "had a gradient on one side that was not seen on the other",
                       "Capture both again with this version's capture-script, and with gradients "
                       "that autograd returns, not ones that a fused kernel writes.",
                       account_);
  }

 private:
  void compare_parameter(const std::string& name, const NamedCapture& side, const Capture& other) {
    const auto& parameters = side.capture.parameters;
    if (!parameters.contains(name) || !other.parameters.contains(name) || side.capture.incomplete)
      return;
    const CapturedParameter& own = parameters.at(name);
    const CapturedParameter& theirs = other.parameters.at(name);
    const std::string module = name.substr(0, name.rfind('.'));
    const std::string role = name.substr(name.rfind('.') + 1);
    if (own.non_finite && !theirs.non_finite) {
      account_.lost_gradients.push_back({module,
                                         name + ".grad",
                                         side.side,
                                         "it has NaN or infinity, and on the other side it has not",
                                         DType::fp32,
                                         {},
                                         true});
    }
    // Where none was reached, a library may keep them elsewhere. A layer's own tensors tell more.
    const bool any_reached = std::ranges::any_of(
        parameters, [](const auto& entry) { return entry.second.got_gradient; });
    if (!any_reached || account_.layers.contains(module) || !theirs.got_gradient || theirs.frozen ||
        (own.got_gradient && !own.frozen))
      return;
    account_.lost_gradients.push_back(
        {module,
         fmt::format("{}/grad_{}", module, role),
         side.side,
         own.got_gradient ? "it is frozen on some ranks only"
                          : "no gradient reaches it, and on the other side one does",
         DType::fp32,
         {}});
  }

  void erase(const std::string& name) {
    for (const auto& named : sides_) {
      for (auto& rank : named.capture.ranks) rank.erase(name);
    }
  }

  // False if some rank has the gradient and another lacks it.
  bool compare_gradient(const Layer& layer, const std::string& role) {
    const std::string gradient = fmt::format("{}grad_{}", layer.prefix, role);
    auto held = chunks_of(sides_[0].capture.ranks, gradient);
    if (held.empty()) held = chunks_of(sides_[1].capture.ranks, gradient);
    bool whole = true;
    for (const auto& [capture, side] : sides_) {
      const Strings ranks = ranks_lacking(capture, layer.prefix + role, gradient);
      if (held.empty() || ranks.empty()) continue;
      whole = false;
      const bool said = capture.incomplete ||
                        (role == "output" && capture.recomputed.contains(module_of(layer.name)));
      if (said) continue;
      if (role == "output" ? !capture.has_account : !capture.frozen.contains(layer.prefix + role)) {
        unsure_.insert(layer.name);
        continue;
      }
      const std::string where =
          ranks.size() < capture.ranks.size() ? " on rank " + listed(ranks, 4) : "";
      account_.lost_gradients.push_back(
          {layer.name, gradient, side,
           fmt::format("no gradient reaches it{}, and on the other side one does", where),
           held.front().tensor.dtype(), held.front().tensor.shape()});
    }
    return whole;
  }

  const std::array<NamedCapture, 2>& sides_;
  CaptureAccount& account_;
  std::set<std::string> unsure_;
};

CountEntry count_of(std::size_t compared, std::size_t total) {
  return {static_cast<Index>(compared), static_cast<Index>(std::max(compared, total))};
}

// The largest of the least differences that each test would have found.
double sensitivity_of(const Evidence& evidence, const Judgement& judgement) {
  const bool two_sides = !evidence.ranks.empty() && !evidence.sharded_alone;
  double least = two_sides ? judgement.least_jump : 0;
  for (const auto& tensor : judgement.tensors) {
    for (const auto& side : {tensor.unsharded, tensor.sharded}) {
      if (side && side->score.relative_noise > 0 && side->score.relative_noise < kAllNoise)
        least = std::max(least, side->score.power.whole);
    }
  }
  return least > 0 ? least : HUGE_VAL;
}

}  // namespace

CaptureAccount account_for(const Capture& alone) {
  CaptureAccount account;
  add_own_gaps(alone, "The capture", [](const std::string&) { return true; }, account);
  return account;
}

CaptureAccount account_for(Capture& full, Capture& sharded) {
  CaptureAccount account;
  const auto wanted = [&](const std::string& module) {
    return module == "clip" || (full.wanted(module) && sharded.wanted(module));
  };
  const std::array<NamedCapture, 2> sides{{{full, "unsharded"}, {sharded, "sharded"}}};
  std::array<std::set<std::string>, 2> names;
  for (const std::size_t i : {0U, 1U}) {
    add_own_gaps(sides[i].capture, fmt::format("The {} capture", sides[i].side), wanted, account);
    names[i] = sides[i].capture.unseen;
    for (const auto& layer : sides[i].capture.layers) names[i].insert(layer.name);
  }
  for (const std::size_t i : {0U, 1U}) {
    Strings unpaired;
    for (const auto& layer : sides[i].capture.layers) {
      if (account.layers.contains(layer.name) && !names[1 - i].contains(layer.name))
        unpaired.push_back(layer.name);
    }
    if (sides[1 - i].capture.incomplete) continue;
    add_missing_layers(
        unpaired, fmt::format("ran in the {} capture only", sides[i].side),
        "If the other calls them otherwise, give capture() a rename function. To leave "
        "them out, give it only=.",
        account);
  }
  GradientAccount gradients(sides, account);
  for (const auto& layer : full.layers) {
    if (names[1].contains(layer.name) && !sharded.unseen.contains(layer.name))
      gradients.compare_layer(layer);
  }
  gradients.compare_parameters();
  return account;
}

CoverageEntry coverage_of(const CaptureAccount& account, const Evidence& evidence,
                          const Judgement& judgement) {
  std::set<std::string> parameters;
  std::set<std::string> gradients;
  std::set<std::string> judged;
  for (const auto& tensor : judgement.tensors) {
    if (tensor.unsharded || tensor.sharded) judged.insert(tensor.name);
  }
  // A weight that is no parameter of its own, as a tied head's, is counted where it is one.
  const auto add = [&](std::set<std::string>& names, const std::string& name) {
    if (account.parameters.empty() || account.parameters.contains(name)) names.insert(name);
  };
  for (const auto& layer : evidence.layers) {
    for (const char* role : {"weight", "bias"}) {
      const std::string name = fmt::format("{}.{}", module_of(layer.name), role);
      if (evidence.full.contains(layer.prefix + role)) add(parameters, name);
      if (judged.contains(fmt::format("{}grad_{}", layer.prefix, role))) add(gradients, name);
    }
  }
  const auto reached = static_cast<std::size_t>(
      std::ranges::count_if(account.parameters, [](const auto& entry) { return entry.second; }));
  return {
      .modules = count_of(evidence.layers.size(), account.layers.size() + account.skipped.size()),
      .parameters = count_of(parameters.size(), account.parameters.size()),
      .gradients = count_of(gradients.size(), reached),
      .sensitivity = sensitivity_of(evidence, judgement)};
}

}  // namespace shardiff
