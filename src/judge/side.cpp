#include "shardiff/judge/side.hpp"

#include <algorithm>

namespace shardiff {
namespace {

// A lone number may be saved with or without a dimension, and tokens with their dimensions merged.
std::vector<Chunk> in_shape_of_full(std::vector<Chunk> pieces, const Tensor& full) {
  for (auto& piece : pieces) {
    if (full.size() == 1 && piece.tensor.size() == 1)
      piece.tensor = piece.tensor.reshaped(full.shape());
    if (std::min(full.dimensions(), piece.tensor.dimensions()) < 2 ||
        full.dimensions() == piece.tensor.dimensions() || full.rows() != piece.tensor.rows())
      continue;
    Shape shape = full.shape();
    shape.back() = piece.tensor.cols();
    piece.tensor = piece.tensor.reshaped(shape);
  }
  return pieces;
}

}  // namespace

Side::Side(const Layer& its_layer, const std::vector<Role>& all_roles, const TensorMap& full,
           const std::vector<TensorMap>& ranks, const Layouts& layouts, const SideHints& known,
           const Problem* equal_problem)
    : layer(its_layer),
      roles(all_roles),
      hints(known),
      rank_count(std::ssize(ranks)),
      shares_problem(equal_problem != nullptr),
      compute_(its_layer.autocast) {
  TensorMap operands;
  for (const auto& each : roles) {
    roles_by_name_[each.name] = &each;
    if (each.is_result() && !each.axes.empty()) results_with_axes_.push_back(&each);
    const std::string name = layer.prefix + each.name;
    const Tensor& whole = full.at(name);
    auto pieces = in_shape_of_full(chunks_of(ranks, name), whole);
    if (pieces.empty() && each.is_result()) continue;
    auto layout = layout_for(layouts, name);
    if (pieces.empty()) {
      borrowed_[each.name] = true;
      pieces.push_back({0, whole});
      layout.reset();
    }
    const Tensor& tensor =
        tensors.emplace(each.name, join(name, whole.shape(), std::move(pieces), layout))
            .first->second.tensor();
    const bool computed_in = each.use != Role::Use::scale && each.use != Role::Use::integer;
    if (computed_in && !is_fp8(tensor.dtype()) && !borrowed_.contains(each.name))
      compute_ = coarser(compute_, tensor.dtype());
    if (each.is_result()) continue;
    operands[each.name] = tensor;
    shares_problem = shares_problem && bitwise_equal(equal_problem->operands.at(each.name), tensor);
  }
  if (shares_problem) {
    problem_ = std::make_shared<Problem>(*equal_problem);
  } else {
    problem_ = std::make_shared<Problem>(layer.formula, operands);
  }
}

const Role& Side::role(const std::string& name) const { return *roles_by_name_.at(name); }

const Role* Side::addend_of(const Role& result) const {
  for (const auto& need : result.needs) {
    if (role(need).use == Role::Use::addend) return &role(need);
  }
  return nullptr;
}

Split Side::split_of(const Role& result) const {
  Split split;
  bool on_mesh = false;
  // On a mesh several axes are split at once, and the one that is summed over adds the noise.
  // Otherwise the second is sequence parallelism, which gathers the tokens first.
  const auto says_more = [&](const std::string& axis, const Joined& held) {
    if (on_mesh || held.on_mesh()) return result.has_axis(split.axis) && !result.has_axis(axis);
    return split.axis == kTokenAxis && axis != kTokenAxis;
  };
  const auto consider = [&](const std::string& name) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) return;
    const Joined& held = found->second;
    for (const int dim : held.cut_dimensions()) {
      const std::string axis = role(name).axis_at(dim, held.tensor().dimensions());
      if (axis.empty() || (!split.axis.empty() && !says_more(axis, held))) continue;
      split = {axis, dim, held.shares(dim)};
      on_mesh = held.on_mesh();
    }
  };
  for (const auto& need : result.needs) consider(need);
  const bool unseen =
      std::ranges::any_of(result.needs, [&](const auto& need) { return borrowed_.contains(need); });
  for (const Role* other : results_with_axes_) {
    if (unseen && split.axis.empty() &&
        (layer.usual_split == kTokenAxis || !other->has_axis(kTokenAxis)))
      consider(other->name);
  }
  for (std::size_t i = 0; unseen && split.axis.empty() && i < result.needs.size(); ++i) {
    const auto dim = dimension_of(role(result.needs[i]), {layer.usual_split});
    if (!dim) continue;
    split.axis = layer.usual_split;
    const Index extent = tensors.at(result.needs[i]).tensor().extent(*dim);
    for (Index rank = 0; rank < rank_count; ++rank)
      split.shares.push_back({rank, chunk(extent, rank_count, rank)});
  }
  split.summed = split.shares.size() > 1 && !result.has_axis(split.axis);
  return split;
}

std::optional<int> Side::dimension_of(const Role& of, const Split& split) const {
  if (split.axis.empty() || !of.has_axis(split.axis)) return std::nullopt;
  if (split.axis == kTokenAxis) return split.token_dim;
  return of.has_tokens()
             ? tensors.at(of.name).tensor().dimensions() - 1
             : static_cast<int>(std::ranges::find(of.axes, split.axis) - of.axes.begin());
}

Index Side::known_slices(const Role& result) const {
  const auto known = hints.roundings.find(layer.prefix + result.name);
  return known == hints.roundings.end() ? 0 : known->second;
}

Arithmetic Side::arithmetic(const Role& result) const {
  const Joined& held = tensors.at(result.name);
  const DType dtype = held.tensor().dtype();
  const Split split = split_of(result);
  Arithmetic strict{.result = dtype,
                    .compute = result.own_precision ? dtype : compute_,
                    .partial = dtype,
                    .underflow = hints.underflow};
  if (split.summed) strict.roundings = std::ssize(split.shares);
  if (held.is(Placement::Kind::partial) && !held.on_mesh())
    strict.roundings = std::ssize(held.chunks);
  strict.roundings = std::max(strict.roundings, held.layout.partial_terms());
  strict.roundings += known_slices(result);
  // The reference is no better than an fp64 result, and their errors add.
  if (compute_ == DType::fp64) strict.wide_unit = 2 * unit_roundoff(DType::fp64);
  return strict;
}

Shards Side::shards_of(const Role& result, const Shape& shape) const {
  const Joined& held = tensors.at(result.name);
  const Shape& own = held.tensor().shape();
  if (held.tensor().size() == 0 || shape.empty()) return {};
  const bool flat = held.is(Placement::Kind::flat);
  const bool cut = flat || held.is(Placement::Kind::shard);
  // A result that was gathered afterwards still has the shards that its operands show.
  const Split split = held.is(Placement::Kind::replicate) ? split_of(result) : Split{};
  const auto dim = cut ? std::optional(held.placement.dim) : dimension_of(result, split);
  if (!dim || *dim >= std::ssize(own) || (own != shape && *dim != 0)) return {};
  // In elements of the held tensor, for each step along the reference's dimension.
  const Index given = flat ? 1 : stride_of(own, *dim);
  const Index wanted = stride_of(shape, *dim);
  Shards shards{*dim};
  Index end = 0;
  for (const auto& piece : cut ? held.shares(*dim) : split.shares) {
    if (piece.range.size == 0 || end == shape[*dim]) continue;
    if (piece.range.begin * given != end * wanted || piece.range.size * given % wanted != 0)
      return {};
    shards.ranks.push_back(piece.rank);
    shards.ranges.push_back({end, piece.range.size * given / wanted});
    end = shards.ranges.back().end();
  }
  return end == shape[*dim] && shards.ranges.size() > 1 ? shards : Shards{};
}

Assumptions Side::assumptions(const Role& result) const {
  Assumptions assumed{.compute = arithmetic(result).compute};
  const Split split = split_of(result);
  if (!split.summed) return assumed;
  // If a later token dimension is split, a rank's terms are not adjacent. Runs of the same lengths
  // are replayed in their place, which gives the same amount of noise.
  Index terms_per_step = 1;
  if (split.axis == kTokenAxis)
    terms_per_step = tensors.at(result.needs.front()).tensor().rows() /
                     std::max<Index>(split.shares.back().range.end(), 1);
  for (const auto& piece : split.shares)
    assumed.rank_ends.push_back(piece.range.end() * terms_per_step);
  std::ranges::sort(assumed.rank_ends);
  return assumed;
}

Problem Side::local_problem(const Problem& whole, const Split& split, Range range,
                            std::optional<Index> rank) const {
  TensorMap operands;
  for (const auto& [name, tensor] : whole.operands) {
    const Joined& held = tensors.at(name);
    const auto dim = dimension_of(role(name), split);
    const auto own = std::ranges::find(held.chunks, rank.value_or(-1), &Chunk::rank);
    if (dim && held.is(Placement::Kind::fused) && own != held.chunks.end()) {
      operands[name] = own->tensor;
    } else {
      operands[name] = dim && *dim < tensor.dimensions() && range.end() <= tensor.extent(*dim)
                           ? slice(tensor, *dim, range)
                           : tensor;
    }
  }
  return whole.with(operands);
}

}  // namespace shardiff
