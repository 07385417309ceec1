#include "shardiff/judge/evidence.hpp"

#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

void stack_terms(Evidence& evidence, const std::string& name, const Tensor& sum) {
  const auto stack = [&](TensorMap& tensors) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || sum.size() == 0) return;
    Tensor& terms = found->second;
    const bool is_stack = terms.dimensions() > 1 && terms.size() == terms.extent(0) * sum.size();
    if (terms.size() != sum.size() && !is_stack)
      throw InputError(
          "'{}' of shape {} is no term of a sum of shape {}, and no stack of such terms", name,
          shape_text(terms.shape()), shape_text(sum.shape()));
    Shape shape = sum.dimensions() == 0 ? Shape{1} : sum.shape();
    shape.insert(shape.begin(), terms.size() / sum.size());
    terms = terms.reshaped(shape);
  };
  stack(evidence.full);
  for (auto& rank : evidence.ranks) stack(rank);
  const auto held = chunks_of(evidence.ranks, name);
  if (held.empty() || evidence.full.contains(name) || sum.size() == 0) return;
  if (held.size() < evidence.ranks.size())
    throw InputError("only {} of {} ranks have '{}'. Save it on every rank", held.size(),
                     evidence.ranks.size(), name);
  Shape all = held.front().tensor.shape();
  all.front() = 0;
  for (const auto& each : held) all.front() += each.tensor.extent(0);
  evidence.full[name] = join(name, all, held, Layout::of(Placement::Kind::shard)).tensor();
}

}  // namespace shardiff
