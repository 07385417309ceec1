#pragma once

#include "../support.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {

// Settings from text such as "op=clip ranks=8".
inline Json settings_from(const std::string& text) {
  Json settings = {{"backend", "cpu"}};
  for (const auto& pair : split(text, ' '))
    settings[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
  return normalise_settings(all_options(), settings);
}

// A run's tensors as `check` would see them: without what `run` knows about its own kernels.
inline Evidence evidence_of(const std::string& text, const TensorMap& operands = {}) {
  const Case config = parse_case(settings_from(text));
  const Operator& op = find_operator(config[kOp]);
  const auto backend = make_backend(backend_settings(config));
  const TensorMap all = make_operands(op.runnable().operands(config), config, operands);
  const auto side = [&](RunSide which) {
    const auto group = make_local_group(which == RunSide::sharded ? config[kRanks] : 1);
    return run_side(op, config, which, *backend, *group, all).ranks;
  };
  return {.layers = op.layers(config),
          .full = side(RunSide::unsharded).front(),
          .ranks = side(RunSide::sharded),
          .layouts = op.layouts(config),
          .chain = op.chain};
}

// "rounding" for either passing verdict; otherwise the verdict and the causes of the fault.
inline std::string outcome_of(const Judgement& judgement) {
  std::string text = word_for(std::max(judgement.verdict, Verdict::rounding));
  for (const auto& finding : judgement.causes) {
    if (finding.is_fault()) text += ' ' + word_for(finding.cause);
  }
  return text;
}
inline std::string outcome_of(const Evidence& evidence) {
  return outcome_of(judge(evidence, {}, false));
}

inline void change_on_ranks(Evidence& evidence, const std::string& name,
                            const std::function<float(Index rank, Index at, float value)>& change) {
  for (Index rank = 0; rank < std::ssize(evidence.ranks); ++rank) {
    const Tensor old = evidence.ranks[rank].at(name);
    evidence.ranks[rank][name] = by_position(old.dtype(), old.shape(), [&](Index at) {
      return change(rank, at, static_cast<float>(old.at(at)));
    });
  }
}

}  // namespace shardiff
