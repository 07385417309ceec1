// All ranks in one process, adding in a stated order. docs/operators.md gives each order.
#include <algorithm>
#include <bit>

#include "shardiff/collective/group.hpp"

namespace shardiff {
namespace {

// Sums one short run of the members' tensors.
class RunSum {
 public:
  using Values = std::vector<float>;
  RunSum(const std::vector<Tensor>& members, Range run) : members_(members), run_(run) {}

  // A ring's sum ends at member `last`.
  [[nodiscard]] Values in_order(ReduceOrder order, Index last) const {
    if (order == ReduceOrder::pairwise) return pairwise({0, std::ssize(members_)});
    if (order == ReduceOrder::tree) return subtree(0);
    return chain(order == ReduceOrder::ring ? last + 1 : 0);
  }

 private:
  [[nodiscard]] Values own(Index member) const {
    Values values(run_.size);
    members_[member].read(run_.begin, run_.size, values.data());
    return values;
  }

  [[nodiscard]] Values add(Values a, const Values& b) const {
    std::ranges::transform(a, b, a.begin(), std::plus{});
    round_all(members_.front().dtype(), a.data(), run_.size);
    return a;
  }

  [[nodiscard]] Values chain(Index first) const {
    const Index count = std::ssize(members_);
    Values total = own(first % count);
    for (Index step = 1; step < count; ++step)
      total = add(std::move(total), own((first + step) % count));
    return total;
  }

  [[nodiscard]] Values pairwise(Range members) const {
    if (members.size == 1) return own(members.begin);
    const auto half =
        static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(members.size - 1)));
    return add(pairwise({members.begin, half}),
               pairwise({members.begin + half, members.size - half}));
  }

  // NCCL's binary tree: a node's children lie half its lowest set bit to either side.
  [[nodiscard]] Values subtree(Index node) const {
    const Index count = std::ssize(members_);
    Index reach =
        (node == 0 ? static_cast<Index>(std::bit_ceil(members_.size())) : node & -node) / 2;
    Values total = own(node);
    if (node > 0 && reach > 0) total = add(std::move(total), subtree(node - reach));
    while (reach > 0 && node + reach >= count) reach /= 2;
    return reach > 0 ? add(std::move(total), subtree(node + reach)) : total;
  }

  const std::vector<Tensor>& members_;
  Range run_;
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
    for (Index at = begin; at < begin + count;) {
      const RingChunk ring = chunk_at(at, first, std::ssize(members));
      const Range run{at, std::min(ring.end, begin + count) - at};
      std::ranges::copy(RunSum(members, run).in_order(order, ring.last_member), out + (at - begin));
      at = run.end();
    }
  });
}

class LocalGroup : public Group {
 public:
  explicit LocalGroup(Index ranks) : ranks_(ranks) {}
  [[nodiscard]] Index size() const override { return ranks_; }
  [[nodiscard]] Range hosted() const override { return {0, ranks_}; }

  PerRank all_reduce(const PerRank& parts, Reduction reduction) override {
    return by_team(parts, reduction.teams, [&](const auto& members) {
      return sum_of_members(members, reduction.order, all_reduce_chunk);
    });
  }

  PerRank reduce_scatter(const PerRank& parts, Reduction reduction) override {
    const Teams teams = reduction.teams;
    PerRank sums = by_team(parts, teams, [&](const auto& members) {
      return sum_of_members(members, reduction.order, reduce_scatter_chunk);
    });
    for (Index rank = 0; auto& sum : sums)
      sum = slice(sum.flattened(), 0, chunk(sum.size(), teams.size, teams.position(rank++)));
    return sums;
  }

  PerRank all_gather(const PerRank& parts, Teams teams) override {
    return by_team(parts, teams, [](std::vector<Tensor> members) {
      for (auto& member : members) member = member.flattened();
      return concatenate(members, 0).in_memory();
    });
  }

  std::vector<TensorMap> collect(std::vector<TensorMap> hosted_tensors) override {
    return hosted_tensors;
  }

 private:
  // Every member of a team gets what `combine` makes of the team's tensors.
  [[nodiscard]] PerRank by_team(
      const PerRank& parts, Teams teams,
      const std::function<Tensor(const std::vector<Tensor>&)>& combine) const {
    PerRank results(parts.size());
    for (Index rank = 0; rank < ranks_; ++rank) {
      if (teams.leader(rank) != rank) {
        results[rank] = results[teams.leader(rank)];
        continue;
      }
      std::vector<Tensor> members;
      members.reserve(teams.size);
      for (Index i = 0; i < teams.size; ++i) members.push_back(parts[rank + (i * teams.stride)]);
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
