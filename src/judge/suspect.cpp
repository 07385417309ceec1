#include "shardiff/judge/suspect.hpp"

#include <algorithm>

namespace shardiff {
namespace {

Problem cast_operands(const Side& side, Cast cast) {
  using enum Role::Use;
  TensorMap operands = side.problem().operands;
  for (auto& [name, tensor] : operands) {
    const Role::Use use = side.role(name).use;
    // TF32 kernels take their addend in fp32.
    const bool kept =
        use == scale || use == integer || (use == addend && cast.dtype == DType::tf32);
    if (!kept && tensor.dtype() != cast.dtype && !is_fp8(tensor.dtype()))
      tensor = after_cast(tensor, cast);
  }
  return side.problem().with(operands);
}

}  // namespace

Suspect::Suspect(const Side& its_side, const Role& its_role, const Standard& standard,
                 Tensor other_side, Score strict_score, Index sample)
    : Standard(standard),
      cast_problem_(
          its_side.layer.formula->is_autocast() && is_16_bit(its_side.compute_dtype())
              ? std::make_unique<const Problem>(cast_operands(its_side, {its_side.compute_dtype()}))
              : nullptr),
      side(its_side),
      role(its_role),
      held(side.tensors.at(role.name)),
      counterpart(std::move(other_side)),
      failed(std::move(strict_score)),
      problem(cast_problem_ ? *cast_problem_ : side.problem()),
      sample_(sample) {}

std::optional<Tensor> Suspect::addend() const {
  const Role* added = side.addend_of(role);
  return added ? problem.find(added->name) : std::nullopt;
}

Problem Suspect::with_addend(const std::optional<Tensor>& other) const {
  const Role* added = side.addend_of(role);
  if (added == nullptr) return problem;
  TensorMap operands = problem.operands;
  operands.erase(added->name);
  if (other) operands[added->name] = *other;
  return problem.with(operands);
}

Parts Suspect::whole(const Reference& expected) const {
  Parts parts;
  for (const auto& copy : held.copies) parts.push_back({copy.tensor, expected});
  return parts;
}

PartsUnder Suspect::whole(const Problem& changed) const {
  return [this, changed](const Assumptions& assumptions) {
    return whole(changed.reference(role.name, assumptions));
  };
}

std::optional<Part> Suspect::own_part(const Chunk& piece, const Reference& local) const {
  if (piece.tensor.size() == element_count(local.shape)) return Part{piece.tensor, local};
  if (held.is(Placement::Kind::flat) && local.shape.size() == 1) {
    return Part{slice(piece.tensor, 0, {0, held.range_of(piece).size}),
                sliced(local, 0, held.range_of(piece))};
  }
  if (held.is(Placement::Kind::shard) && local.shape == held.tensor().shape())
    return Part{piece.tensor, sliced(local, held.placement.dim, held.range_of(piece))};
  return std::nullopt;
}

std::optional<Score> Suspect::fits(const Parts& parts, const Arithmetic& arithmetic,
                                   std::optional<DType> overflow) const {
  ScoreOptions options{.sample = sample_, .overflow = overflow, .stop_early = true};
  for (const auto& part : parts) {
    if (failed.max.at < 0 || part.reference.shape != reference.shape) continue;
    ScoreOptions probe = options;
    probe.only = probe_around(failed.max.at, reference);
    const Score sampled = score(part.reference, {{part.actual, arithmetic}}, probe).front();
    if (sampled.max.value > sampled.max_limit) return std::nullopt;
  }
  std::optional<Score> worst;
  for (const auto& part : parts) {
    Subject own = subject_for(part.actual, arithmetic);
    if (part.reference.shape != reference.shape) own.shards = {};
    const Score next = score(part.reference, {own}, options).front();
    if (!next.passes()) return std::nullopt;
    if (!worst || std::pair(next.excused, next.rms) > std::pair(worst->excused, worst->rms))
      worst = next;
  }
  return worst;
}

std::optional<Score> Suspect::fits_either_way(const PartsUnder& parts, Assumptions assumptions,
                                              const Arithmetic& arithmetic) const {
  if (auto inferred = fits(parts(assumptions), arithmetic)) return inferred;
  assumptions.measured = true;
  return fits(parts(assumptions), arithmetic);
}

std::optional<Score> Suspect::fits_leniently(const PartsUnder& parts) const {
  return fits_either_way(parts, assumed, lenient);
}

Score Suspect::score_of(const Reference& expected, const Arithmetic& arithmetic) const {
  return score(expected, {subject_for(held.tensor(), arithmetic)}, {.sample = sample_}).front();
}

Problem Suspect::with_cast_operands(Cast cast) const { return cast_operands(side, cast); }

Region Suspect::window_of_shard(std::size_t shard, Index elements) const {
  Region within = reference.everything();
  if (shards.dim + 1 == std::ssize(reference.shape) && !shards.ranges.empty()) {
    within.cols = shards.ranges[shard];
  } else if (!shards.ranges.empty()) {
    const Index step = stride_of(reference.shape, shards.dim) / reference.cols();
    within.rows = {shards.ranges[shard].begin * step, shards.ranges[shard].size * step};
  }
  const Index worst = std::max<Index>(failed.max.at, 0);
  return window_in(within, worst / reference.cols(), worst % reference.cols(), elements);
}

Region Suspect::window(Index elements) const {
  if (failed.worst_shard >= 0)
    return window_of_shard(static_cast<std::size_t>(failed.worst_shard), elements);
  const Index worst = std::max<Index>(failed.max.at, 0);
  return window_in(reference.everything(), worst / reference.cols(), worst % reference.cols(),
                   elements);
}

std::vector<double> Suspect::values_in(const Region& region) const {
  return read_region(held.tensor().reshaped(reference.shape), region);
}

Part Suspect::part_of_shard(std::size_t shard, const Reference& expected) const {
  const Range range = shards.ranges[shard];
  return {slice(held.tensor().reshaped(reference.shape), shards.dim, range),
          sliced(expected, shards.dim, range)};
}

std::optional<Diagnosis> explained(const std::optional<Score>& score, Finding finding) {
  if (!score) return std::nullopt;
  finding.fit["residual_sigmas"] = score->rms;
  if (!finding.basis) finding.basis = Basis::recomputed;
  return Diagnosis{*score, std::move(finding)};
}

std::optional<Diagnosis> allowed(const std::optional<Score>& score, Finding finding) {
  finding.basis = Basis::allowed;
  return explained(score, std::move(finding));
}

}  // namespace shardiff
