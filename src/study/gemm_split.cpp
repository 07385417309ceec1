#include "gemm_split.hpp"

#include <algorithm>

#include "shardiff/ops/linear/settings.hpp"
#include "shardiff/report/command_line.hpp"

namespace shardiff {
namespace {

// The fastest sound class of a shard with the bits that `full` has in that shard's part.
const AlgorithmClass* matching_class(const AlgorithmClass& full, const GemmStudy& shard,
                                     std::size_t part) {
  const AlgorithmClass* best = nullptr;
  for (const auto& group : shard.classes) {
    if (is_fault(group.verdict) || group.part_hashes.front() != full.part_hashes[part]) continue;
    if (best == nullptr || group.best_us < best->best_us) best = &group;
  }
  return best;
}

// The fastest pins that give equal bits. Leaving the full GEMM's bits as they are is preferred.
void find_pins(const GemmStudy& full, std::span<const GemmStudy> shards, PassAnswer& answer) {
  std::optional<std::pair<bool, double>> best;
  for (const auto& group : full.classes) {
    const auto pin = [](const GemmStudy& gemm, const AlgorithmClass& with) {
      return gemm_key(gemm.pass, gemm.m, gemm.n, gemm.k) + '@' + with.algorithms.front().name;
    };
    Strings pins;
    const bool changes_full = !group.contains(full.chosen);
    if (changes_full) pins.push_back(pin(full, group));
    std::vector<const AlgorithmClass*> matches(shards.size());
    for (std::size_t i = 0; i < shards.size(); ++i)
      matches[i] = matching_class(group, shards[i], i);
    if (is_fault(group.verdict) || std::ranges::count(matches, nullptr) > 0) continue;
    const GemmStudy& last = shards.back();
    if (const GemmStudy& first = shards.front();
        std::tie(first.m, first.n) == std::tie(last.m, last.n)) {  // one pin then serves both
      const bool is_default = matches.front()->contains(first.chosen);
      if (!matches.back()->contains(is_default ? first.chosen
                                               : matches.front()->algorithms.front().name))
        continue;
      matches.resize(1);
    }
    for (std::size_t i = 0; i < matches.size(); ++i) {
      if (!matches[i]->contains(shards[i].chosen)) pins.push_back(pin(shards[i], *matches[i]));
    }
    const std::pair rank(changes_full, matches.front()->best_us.value_or(0));
    if (best && *best <= rank) continue;
    best = rank;
    answer.algo = joined(pins, ";");
    const AlgorithmClass* usual = shards.front().chosen_class();
    if (usual != nullptr && usual->best_us > 0 && rank.second > 0)
      answer.cost = rank.second / usual->best_us.value_or(1);
  }
}

PassAnswer answer_for(std::span<const GemmStudy> studies, bool splits_k,
                      const std::function<std::string()>& find_nearby) {
  const GemmStudy& full = studies.front();
  const auto shards = studies.subspan(1);
  PassAnswer answer{.pass = full.pass, .split_sum = splits_k};
  if (answer.split_sum) {
    answer.text =
        "The ranks split this sum, so no choice of algorithm makes the bits equal. run --invariant "
        "tries one fixed summation tree.";
    return answer;
  }
  if (std::ranges::count(studies, nullptr, &GemmStudy::chosen_class) > 0) {
    answer.compared = false;
    answer.text = "A default algorithm did not run, so there are no bits to compare.";
    return answer;
  }
  answer.same_class = true;
  for (std::size_t i = 0; answer.same_class && i < shards.size(); ++i) {
    answer.same_class =
        shards[i].chosen_class()->part_hashes.front() == full.chosen_class()->part_hashes[i];
  }
  if (answer.same_class) {
    answer.text = "The full and shard shapes land in the same class.";
    return answer;
  }
  find_pins(full, shards, answer);
  answer.nearby = find_nearby();
  answer.text = "The shard shape lands in another class. ";
  answer.text += answer.algo.empty() ? "No algorithm that was tried gives both the same bits."
                                     : fmt::format("run {} gives the same bits",
                                                   shell_command({"--algo", answer.algo}));
  if (!answer.algo.empty())
    answer.text +=
        answer.cost ? fmt::format(", in {:.2f} times the shard's time.", *answer.cost) : ".";
  if (!answer.nearby.empty())
    answer.text += fmt::format(" With {}, the default algorithms agree.", answer.nearby);
  return answer;
}

}  // namespace

GemmSplit::GemmSplit(const Case& config, Pass pass, const TensorMap& operands)
    : config_(config),
      ordinary_{pass, operands.at(pass == Pass::forward ? "input" : "grad_output"),
                operands.at(pass == Pass::grad_weight ? "input" : "weight"), result_dtype(config)},
      cancelling_(cancelling_twin(ordinary_)),
      bias_(pass == Pass::forward ? find_tensor(operands, "bias") : std::nullopt) {}

GemmShard GemmSplit::whole() const {
  return {{0, ordinary_.m()}, {0, ordinary_.n()}, {0, ordinary_.k()}};
}

bool GemmSplit::splits_k() const { return shards.front().k.size < ordinary_.k(); }

Gemm GemmSplit::gemm(bool cancels, const std::optional<GemmShard>& shard) const {
  const RunSide side = shard ? RunSide::sharded : RunSide::unsharded;
  const auto [m, n, k] = shard.value_or(whole());
  Gemm result = cancels ? cancelling_ : ordinary_;
  if (k.size < ordinary_.k()) {
    result = cancels ? cancelling_twin(ordinary_.along_k(k)) : ordinary_.along_k(k);
  } else if (bias_ && config_.on(side, kBias) != BiasMode::separate) {
    result.bias = slice(cancels ? filled(bias_->dtype(), bias_->shape(), 0) : *bias_, 0, n);
  }
  if (m.size < ordinary_.m()) result.a = slice(result.a, 1 - result.a_k_dim(), m);
  if (n.size < ordinary_.n()) result.b = slice(result.b, 1 - result.b_k_dim(), n);
  result.options = gemm_settings(config_, side);
  result.options.tf32 = result.options.tf32 || config_[kDtype] == DType::tf32;
  return result;
}

bool GemmSplit::defaults_agree(Backend& backend) const {
  return std::ranges::all_of(std::array{true, false}, [&](bool cancels) {
    const Tensor full = backend.gemm(gemm(cancels, {})).values;
    return std::ranges::all_of(shards, [&](const GemmShard& shard) {
      return bitwise_equal(part_of(full, {shard.m, shard.n}),
                           backend.gemm(gemm(cancels, shard)).values);
    });
  });
}

void GemmSplit::study(Backend& backend, const ClassSearch& search,
                      const std::function<std::string()>& find_nearby, AlgorithmStudy& into) const {
  const std::size_t first = into.gemms.size();
  ClassSearch own = search;
  for (const GemmShard& shard : splits_k() ? std::vector<GemmShard>{} : shards)
    own.parts.push_back({shard.m, shard.n});
  into.gemms.push_back(classify_algorithms(backend, gemm(false, {}), gemm(true, {}), own));
  into.gemms.back().side = "unsharded";
  for (const GemmShard& shard : shards) {
    own.parts = {{{0, shard.m.size}, {0, shard.n.size}}};
    into.gemms.push_back(classify_algorithms(backend, gemm(false, shard), gemm(true, shard), own));
    into.gemms.back().side = "sharded";
  }
  into.answers.push_back(answer_for(std::span(into.gemms).subspan(first), splits_k(), find_nearby));
  if (!into.answers.back().same_class) into.verdict = std::max(into.verdict, Verdict::rounding);
}

void sum_up_classes(AlgorithmStudy& study, bool is_simulated) {
  Index unjudged = 0;
  Index refused = 0;
  for (const auto& gemm : study.gemms) {
    for (const auto& group : gemm.classes) {
      if (!is_pass(group.verdict)) study.verdict = std::max(study.verdict, group.verdict);
      unjudged = std::max(unjudged, group.unjudged);
    }
    if (!gemm.failed.empty()) study.verdict = Verdict::defect;
    refused += gemm.refused;
    if (const Algorithm* chosen = gemm.chosen_algorithm(); chosen && chosen->narrow_partials) {
      study.notes.push_back(
          fmt::format("By default the {} {} GEMM uses split-K with 16-bit partial sums.", gemm.side,
                      word_for(gemm.pass)));
    }
  }
  if (refused > 0) {
    study.notes.push_back(fmt::format("{} passed cuBLASLt's check and then refused to start.",
                                      counted(refused, "algorithm")));
  }
  if (unjudged > 0) {
    study.missing.push_back(
        {fmt::format("Up to {} of a result could not be judged: the operands hold NaN or infinity",
                     counted(unjudged, "element")),
         "Give --inputs whose values are finite."});
  } else if (study.verdict == Verdict::inconclusive && study.missing.empty()) {
    study.missing.push_back({"A GEMM's result is all zero", "Use operands that are not zero."});
  }
  if (is_simulated)
    study.notes.emplace_back(
        "Simulated: these are schedules, not cuBLASLt's algorithms, and they have no timings.");
}

}  // namespace shardiff
