#include "shardiff/study/algos.hpp"

#include <algorithm>

#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/linear/settings.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/study/experiment.hpp"

namespace shardiff {
namespace {

// One pass of a linear layer, and the dimension of it that the ranks share out.
class PassShapes {
 public:
  PassShapes(const Case& config, Pass pass, const TensorMap& operands)
      : config_(config), row_(is_row_parallel(config)) {
    const bool forward = pass == Pass::forward;
    ordinary = {pass, operands.at(forward ? "input" : "grad_output"),
                operands.at(pass == Pass::grad_weight ? "input" : "weight"), result_dtype(config)};
    cancelling = cancelling_twin(ordinary);
    bias_ = forward ? find_tensor(operands, "bias") : std::nullopt;
  }

  Gemm ordinary;
  Gemm cancelling;

  [[nodiscard]] bool splits_k() const {
    return config_[kRanks] > 1 && ordinary.pass == (row_ ? Pass::forward : Pass::grad_input);
  }

  // The first shard, and the last if it is shorter.
  [[nodiscard]] std::vector<Range> shards() const {
    auto ranges = chunks(row_ ? config_[kIn] : config_[kOut], config_[kRanks]);
    std::erase_if(ranges, [](Range range) { return range.size == 0; });
    return ranges.back().size == ranges.front().size ? std::vector{ranges.front()}
                                                     : std::vector{ranges.front(), ranges.back()};
  }

  [[nodiscard]] Region part_of_result(Range shard) const {
    const Region whole{{0, ordinary.m()}, {0, ordinary.n()}};
    return cuts_rows() ? Region{shard, whole.cols} : Region{whole.rows, shard};
  }

  [[nodiscard]] Gemm gemm(bool twin, std::optional<Range> shard) const {
    const RunSide side = shard ? RunSide::sharded : RunSide::unsharded;
    Gemm result = twin ? cancelling : ordinary;
    if (bias_ && config_.on(side, kBias) != BiasMode::separate)
      result.bias = twin ? filled(bias_->dtype(), bias_->shape(), 0) : *bias_;
    if (shard && splits_k()) {
      result = twin ? cancelling_twin(ordinary.along_k(*shard)) : ordinary.along_k(*shard);
    } else if (shard && config_[kRanks] > 1 && cuts_rows()) {
      result.a = slice(result.a, 1, *shard);
    } else if (shard && config_[kRanks] > 1) {
      result.b = slice(result.b, 1 - result.b_k_dim(), *shard);
      if (result.bias) result.bias = slice(*result.bias, 0, *shard);
    }
    result.options = gemm_settings(config_, side);
    result.options.tf32 = result.options.tf32 || config_[kDtype] == DType::tf32;
    return result;
  }

  // Whether the default algorithms give the shards the full result's bits.
  [[nodiscard]] bool defaults_agree(Backend& backend) const {
    return std::ranges::all_of(std::array{true, false}, [&](bool twin) {
      const Tensor full = backend.gemm(gemm(twin, {})).values;
      return std::ranges::all_of(shards(), [&](Range shard) {
        return bitwise_equal(part_of(full, part_of_result(shard)),
                             backend.gemm(gemm(twin, shard)).values);
      });
    });
  }

 private:
  [[nodiscard]] bool cuts_rows() const { return !row_ && ordinary.pass == Pass::grad_weight; }

  const Case& config_;
  bool row_;
  std::optional<Tensor> bias_;
};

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
    for (std::size_t i = 0; i < shards.size(); ++i) {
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

// The sharded size, padded so that each shard is a multiple of a tile.
std::string find_nearby_shape(const Experiment& experiment, Pass pass) {
  Case config = experiment.config();
  const bool row = is_row_parallel(config);
  const Option<Index>& size = row ? kIn : kOut;
  for (const Index tile : {8, 16, 64, 128}) {
    const Index padded_size = round_up(config[size], tile * config[kRanks]);
    if (padded_size == config[size] || !config[kInputs].empty()) continue;
    config.set(size, padded_size);
    try {
      if (PassShapes(config, pass,
                     make_operands(experiment.op().runnable().operands(config), config, {}))
              .defaults_agree(experiment.backend()))
        return fmt::format("--{} {}", size.key, padded_size);
    } catch (const WorkerLost&) {
      return "";  // a size that crashes is not suggested, and does not change the verdict
    }
  }
  return "";
}

PassAnswer answer_for(const Experiment& experiment, const PassShapes& shapes,
                      std::span<const GemmStudy> studies) {
  const GemmStudy& full = studies.front();
  const auto shards = studies.subspan(1);
  PassAnswer answer{.pass = full.pass, .split_sum = shapes.splits_k()};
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
  answer.nearby = find_nearby_shape(experiment, full.pass);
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

void sum_up_classes(AlgorithmStudy& study) {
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
}

}  // namespace

Report algos_report(const Json& settings, const AlgosRequest& request) {
  const Experiment experiment(overlaid({{"op", "column-linear"}, {"timeout", 10}}, settings),
                              make_isolated_backend);
  const Case& config = experiment.config();
  // A GPU has thousands of algorithms, and a layer six to nine GEMMs.
  constexpr double kSecondsOnGpu = 3;
  const bool exhaustive = request.exhaustive;
  const double seconds =
      request.budget.value_or(config[kBackend] == "cuda" && !exhaustive ? kSecondsOnGpu : HUGE_VAL);
  if (!is_linear_layer(config))
    throw InputError("algos is for column-linear and row-linear, not {}", config[kOp]);
  const TensorMap operands =
      make_operands(experiment.op().runnable().operands(config), config, experiment.given());
  AlgorithmStudy study;
  const Progress progress;
  for (const Pass pass : {Pass::forward, Pass::grad_input, Pass::grad_weight}) {
    progress.update("trying algorithms for pass", static_cast<Index>(pass) + 1, 3);
    const PassShapes shapes(config, pass, operands);
    const std::size_t first = study.gemms.size();
    ClassSearch search{exhaustive, seconds};
    for (const Range shard : shapes.splits_k() ? std::vector<Range>{} : shapes.shards()) {
      search.parts.push_back(config[kRanks] == 1
                                 ? Region{{0, shapes.ordinary.m()}, {0, shapes.ordinary.n()}}
                                 : shapes.part_of_result(shard));
    }
    study.gemms.push_back(classify_algorithms(experiment.backend(), shapes.gemm(false, {}),
                                              shapes.gemm(true, {}), search));
    study.gemms.back().side = "unsharded";
    for (const Range shard : shapes.shards()) {
      const Gemm gemm = shapes.gemm(false, shard);
      study.gemms.push_back(
          classify_algorithms(experiment.backend(), gemm, shapes.gemm(true, shard),
                              {exhaustive, seconds, {{{0, gemm.m()}, {0, gemm.n()}}}}));
      study.gemms.back().side = "sharded";
    }
    study.answers.push_back(answer_for(experiment, shapes, std::span(study.gemms).subspan(first)));
    if (!study.answers.back().same_class)
      study.verdict = std::max(study.verdict, Verdict::rounding);
  }
  sum_up_classes(study);
  Report report = experiment.start_report("algos");

  if (report.simulated.value_or(false))
    study.notes.emplace_back(
        "Simulated: these are schedules, not cuBLASLt's algorithms, and they have no timings.");
  add_algorithms(report, study).exhaustive = exhaustive;
  return report;
}

}  // namespace shardiff
