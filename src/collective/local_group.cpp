// All ranks in one process, adding in a stated order. docs/operators.md gives each order.
#include <algorithm>
#include <bit>
#include <span>

#include "shardiff/collective/group.hpp"
#include "shardiff/numeric/buffer.hpp"

namespace shardiff {
namespace {

// Sums one short run of the members' tensors. Each member is read once, however many of a ring's
// chunks the run holds.
class RunSum {
 public:
  using Values = std::vector<float>;
  RunSum(const std::vector<Tensor>& members, Range run)
      : dtype_(members.front().dtype()),
        count_(std::ssize(members)),
        length_(run.size),
        terms_(count_ * length_) {
    for (Index member = 0; member < count_; ++member)
      members[member].read(run.begin, length_, &terms_[member * length_]);
  }

  // A ring sums `part` of the run, and ends at member `last`. The other orders sum all of it.
  [[nodiscard]] Values in_order(ReduceOrder order, Index last, Range part) const {
    if (order == ReduceOrder::pairwise) return pairwise({0, count_});
    if (order == ReduceOrder::tree) return subtree(0);
    return chain(order == ReduceOrder::ring ? last + 1 : 0, part);
  }

 private:
  [[nodiscard]] const float* terms_of(Index member) const { return &terms_[member * length_]; }
  [[nodiscard]] Values own(Index member) const { return {terms_of(member), terms_of(member + 1)}; }

  [[nodiscard]] Values add(Values total, const float* terms) const {
    std::ranges::transform(total, std::span(terms, total.size()), total.begin(), std::plus{});
    round_all(dtype_, total.data(), std::ssize(total));
    return total;
  }

  [[nodiscard]] Values chain(Index first, Range part) const {
    const float* start = terms_of(first % count_) + part.begin;
    Values total(start, start + part.size);
    for (Index step = 1; step < count_; ++step)
      total = add(std::move(total), terms_of((first + step) % count_) + part.begin);
    return total;
  }

  [[nodiscard]] Values pairwise(Range members) const {
    if (members.size == 1) return own(members.begin);
    const auto half =
        static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(members.size - 1)));
    return add(pairwise({members.begin, half}),
               pairwise({members.begin + half, members.size - half}).data());
  }

  // NCCL's binary tree: a node's children lie half its lowest set bit to either side.
  [[nodiscard]] Values subtree(Index node) const {
    const auto span = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(count_)));
    Index reach = (node == 0 ? span : node & -node) / 2;
    Values total = own(node);
    if (node > 0 && reach > 0) total = add(std::move(total), subtree(node - reach).data());
    while (reach > 0 && node + reach >= count_) reach /= 2;
    return reach > 0 ? add(std::move(total), subtree(node + reach).data()) : total;
  }

  DType dtype_;
  Index count_;
  Index length_;
  Buffer<float> terms_;
};

// Which member an element's ring ends at, and the element where that stops being so.
struct RingChunk {
  Index last_member;
  Index end;
};

// One channel of NCCL's Simple protocol: rounds of 2 MiB chunks, and a short last round.
RingChunk all_reduce_chunk(Index at, const Tensor& tensor, Index members) {
  const Index alignment = 16 / bytes_of(tensor.dtype());
  const Index whole = (Index{2} << 20) / bytes_of(tensor.dtype());
  const Index round = at - (at % (whole * members));
  const Index length =
      std::min(whole, round_up(ceil_div(tensor.size() - round, members), alignment));
  const Index number = (at - round) / length;
  return {number, round + ((number + 1) * length)};
}

RingChunk reduce_scatter_chunk(Index at, const Tensor& tensor, Index members) {
  const Index length = tensor.size() / members;
  return {at / length, ((at / length) + 1) * length};
}

Tensor sum_of_members(const std::vector<Tensor>& members, ReduceOrder order,
                      RingChunk (*chunk_at)(Index, const Tensor&, Index)) {
  const Tensor& first = members.front();
  if (members.size() == 1) return first;
  return Tensor::generate(first.dtype(), first.shape(), [&](Index begin, Index count, float* out) {
    const RunSum sum(members, {begin, count});
    for (Index at = begin; at < begin + count;) {
      // Only a ring's order changes from chunk to chunk.
      const RingChunk ring = order == ReduceOrder::ring ? chunk_at(at, first, std::ssize(members))
                                                        : RingChunk{0, begin + count};
      const Range part{at - begin, std::min(ring.end, begin + count) - at};
      std::ranges::copy(sum.in_order(order, ring.last_member, part), out + part.begin);
      at += part.size;
    }
  });
}

class LocalGroup : public Group {
 public:
  explicit LocalGroup(Index ranks) : ranks_(ranks) {}
  [[nodiscard]] Index size() const override { return ranks_; }
  [[nodiscard]] Range hosted() const override { return {0, ranks_}; }

  PerRank all_reduce(const PerRank& parts, const Reduction& reduction) override {
    return by_group(parts, reduction.axis, [&](const auto& members) {
      return sum_of_members(members, reduction.order, all_reduce_chunk);
    });
  }

  PerRank reduce_scatter(const PerRank& parts, const Reduction& reduction) override {
    const MeshAxis& axis = reduction.axis;
    PerRank sums = by_group(parts, axis, [&](const auto& members) {
      return sum_of_members(members, reduction.order, reduce_scatter_chunk);
    });
    for (Index rank = 0; auto& sum : sums)
      sum = slice(sum.flattened(), 0, chunk(sum.size(), axis.size, axis.position(rank++)));
    return sums;
  }

  PerRank all_gather(const PerRank& parts, const MeshAxis& axis) override {
    return by_group(parts, axis, [](std::vector<Tensor> members) {
      for (auto& member : members) member = member.flattened();
      return concatenate(members, 0).in_memory();
    });
  }

  std::vector<TensorMap> collect(std::vector<TensorMap> hosted_tensors) override {
    return hosted_tensors;
  }

 private:
  // Every member of a group gets what `combine` makes of the group's tensors.
  [[nodiscard]] PerRank by_group(
      const PerRank& parts, const MeshAxis& axis,
      const std::function<Tensor(const std::vector<Tensor>&)>& combine) const {
    PerRank results(parts.size());
    for (Index rank = 0; rank < ranks_; ++rank) {
      if (axis.leader(rank) != rank) {
        results[rank] = results[axis.leader(rank)];
        continue;
      }
      std::vector<Tensor> members;
      members.reserve(axis.size);
      for (Index i = 0; i < axis.size; ++i) members.push_back(parts[rank + (i * axis.stride)]);
      results[rank] = combine(members);
    }
    return results;
  }

  Index ranks_;
};

}  // namespace

std::unique_ptr<Group> make_local_group(Index ranks) { return std::make_unique<LocalGroup>(ranks); }

Tensor pairwise_sum(const std::vector<Tensor>& terms) {
  return sum_of_members(terms, ReduceOrder::pairwise, all_reduce_chunk);
}

}  // namespace shardiff
