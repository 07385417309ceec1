#include "shardiff/judge/own_norms.hpp"

#include <algorithm>

#include "shardiff/diff/gap.hpp"

namespace shardiff {
namespace {

// The gradient that a piece of the suspect was clipped from.
const Tensor& source_of(const Suspect& suspect, const Chunk& piece) {
  const Joined& source = suspect.side.tensors.at(suspect.role.needs.front());
  const auto own = std::ranges::lower_bound(source.chunks, piece.rank, {}, &Chunk::rank);
  const bool same_piece = own != source.chunks.end() && own->rank == piece.rank &&
                          own->tensor.size() == piece.tensor.size();
  return same_piece ? own->tensor : source.tensor();
}

}  // namespace

NormsByRank saved_norms(const Suspect& suspect) {
  NormsByRank norms;
  if (const auto saved = suspect.side.tensors.find(suspect.role.follows);
      saved != suspect.side.tensors.end()) {
    for (const auto& piece : saved->second.chunks) norms[piece.rank] = piece.tensor.at(0);
  }
  return norms;
}

NormsByRank implied_norms(const Suspect& suspect) {
  NormsByRank norms;
  for (const auto& piece : suspect.held.chunks) {
    const Tensor& source = source_of(suspect, piece);
    if (source.size() != piece.tensor.size()) continue;
    const Gap gap = measure_gap(source, piece.tensor);
    // The inverse of factor = max_norm / (norm + 1e-6).
    if (gap.expected_max > 0 && gap.factor > 0)
      norms[piece.rank] = (suspect.problem.constants.max_norm / gap.factor) - 1e-6;
  }
  return norms;
}

std::optional<Score> follows_norms(const Suspect& suspect, const NormsByRank& norms) {
  if (norms.empty()) return std::nullopt;
  Parts parts;
  for (const auto& piece : suspect.held.chunks) {
    Problem local = suspect.problem.with({{suspect.role.needs.front(), source_of(suspect, piece)}});
    local.given_norm = norms.contains(piece.rank) ? norms.at(piece.rank) : norms.begin()->second;
    auto part = suspect.own_part(piece, local.reference(suspect.role.name, suspect.assumed));
    if (!part) return std::nullopt;
    parts.push_back(std::move(*part));
  }
  return suspect.fits(parts, suspect.strict);
}

}  // namespace shardiff
