#include "shardiff/diagnose/suspect.hpp"

#include <algorithm>

namespace shardiff {
namespace {

// A little of the row that holds the worst error: enough to reject most hypotheses at once.
Region probe_around(Index worst, const Reference& reference) {
  constexpr Index kWidth = 128;
  const Index col = worst % reference.cols() / kWidth * kWidth;
  return {{worst / reference.cols(), 1}, {col, std::min(kWidth, reference.cols() - col)}};
}

Problem cast_operands(const Problem& problem, Cast cast) {
  TensorMap operands = problem.operands;
  for (auto& [name, tensor] : operands) {
    // A TF32 GEMM adds its bias in fp32.
    const bool kept = name == "bias" && cast.dtype == DType::tf32;
    if (!kept && tensor.dtype() != cast.dtype && !is_fp8(tensor.dtype()))
      tensor = after_cast(tensor, cast);
  }
  return problem.with(operands);
}

}  // namespace

Suspect::Suspect(const Side& its_side, const Role& its_role, Tensor other_side, Score strict_score,
                 const JudgeOptions& options)
    : cast_problem_(its_side.stage.formula == &kLinearFormula && is_16_bit(its_side.compute_dtype())
                        ? std::make_unique<const Problem>(
                              cast_operands(its_side.problem(), {its_side.compute_dtype()}))
                        : nullptr),
      side(its_side),
      role(its_role),
      held(side.tensors.at(role.name)),
      counterpart(std::move(other_side)),
      failed(std::move(strict_score)),
      split(side.split_of(role)),
      strict(side.arithmetic(role)),
      assumed(side.assumptions(role)),
      reference(side.problem().reference(role.name, assumed)),
      lenient(strict),
      problem(cast_problem_ ? *cast_problem_ : side.problem()),
      sample_(options.sample) {
  lenient.partial = coarser(strict.result, side.compute_dtype());
  if (is_16_bit(lenient.partial) && reference.length > 0) lenient.roundings += most_slices();
  if (may_use_tensor_cores()) lenient.truncation = kFp32Unit;
  if (reference.product &&
      std::ranges::count(options.allow, Cause::low_precision_operands, &Allowance::cause) > 0)
    lenient.operand_unit = unit_roundoff(DType::tf32);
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

std::optional<Part> Suspect::own_part(const Piece& piece, const Reference& local) const {
  if (piece.tensor.size() == element_count(local.shape)) return Part{piece.tensor, local};
  if (held.layout.kind == Layout::Kind::flat && local.shape.size() == 1) {
    return Part{slice(piece.tensor, 0, {0, piece.range.size}), sliced(local, 0, piece.range)};
  }
  if (held.layout.kind == Layout::Kind::dim && local.shape == held.tensor().shape())
    return Part{piece.tensor, sliced(local, held.layout.dim, piece.range)};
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
    const Score next = score(part.reference, {{part.actual, arithmetic}}, options).front();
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
  return score(expected, {{held.tensor(), arithmetic}}, {.sample = sample_}).front();
}

Problem Suspect::with_cast_operands(Cast cast) const { return cast_operands(side.problem(), cast); }

bool Suspect::may_use_tensor_cores() const {
  return reference.product && strict.wide_unit == kFp32Unit &&
         std::ranges::all_of(role.needs, [&](const std::string& name) {
           return name == "bias" ||
                  holds_only(DType::tf32, first_elements(problem.operands.at(name), 4096));
         });
}

bool Suspect::has_fp8_operands() const {
  return reference.product && std::ranges::any_of(role.needs, [&](const std::string& name) {
           return is_fp8(problem.operands.at(name).dtype());
         });
}

Index Suspect::most_slices() const {
  const Index own_terms = reference.length / (split.summed ? std::ssize(split.pieces) : 1);
  // A linear layer's parameter gradients are accumulated over micro-batches of any size.
  if (side.stage.formula == &kLinearFormula && !role.has_tokens())
    return std::clamp<Index>(own_terms, 1, 64);
  // A tensor core takes 16 terms a step, so rounding more often than this is a 16-bit accumulator.
  if (reference.product) return std::clamp<Index>(own_terms / 32, 1, own_terms >= 4096 ? 32 : 16);
  return std::clamp<Index>(own_terms / 8, 1, 16);
}

std::optional<Explanation> explained(const std::optional<Score>& score, Finding finding) {
  if (!score) return std::nullopt;
  finding.fit["residual_sigmas"] = score->rms;
  return Explanation{std::move(finding), *score};
}

}  // namespace shardiff
