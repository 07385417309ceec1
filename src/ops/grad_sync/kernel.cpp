// Data-parallel gradients in flat padded shards, as ZeRO-3 and MiCS keep them. Shard groups are
// runs of consecutive ranks, and replica groups join the ranks at equal positions in their runs.
#include "kernel.hpp"

#include <algorithm>

#include "../clip/kernel.hpp"
#include "shardiff/judge/formula.hpp"

namespace shardiff {
namespace {

class GradSync {
 public:
  GradSync(Execution& run, const TensorMap& operands, const Mesh& mesh)
      : run_(run),
        config_(run.config),
        operands_(operands),
        shards_(mesh.axis("shard")),
        replicas_(mesh.axis("replica")) {}

  Ranks execute() {
    run_.layer = "gather";
    gather_parameters();
    run_.layer = "average";
    for (const auto& name : names_after("local.", operands_)) {
      const Tensor& local = operands_.at("local." + name);
      store(ranks_, "local." + name, run_.shard(local, 0));
      store(ranks_, "grad." + name,
            run_.delivered(run_.ranks() == 1 ? unsharded_average(local) : sharded_average(local)));
    }
    run_.layer = "clip";
    clip_gradients(run_, ranks_,
                   run_.injects(Cause::double_count) ? run_.group.everyone() : shards_,
                   [](Index, const std::string&) { return true; });
    return ranks_;
  }

 private:
  [[nodiscard]] Tensor evenly_padded(const Tensor& tensor) const {
    return padded(tensor.flattened(), 0, round_up(tensor.size(), shards_.size));
  }
  [[nodiscard]] DType accumulation_dtype() const {
    return run_[kMainGrad].value_or(storage_of(config_[kDtype]));
  }

  // Ranks in one process share the tensor that a gather gave them, and so what is made of it.
  [[nodiscard]] static PerRank from_each(const PerRank& gathered,
                                         const std::function<Tensor(const Tensor&)>& make) {
    std::map<const std::byte*, Tensor> made;
    PerRank results;
    for (const auto& tensor : gathered) {
      const std::byte* address = tensor.data().get();
      if (address == nullptr || !made.contains(address)) made[address] = make(tensor).in_memory();
      results.push_back(made[address]);
    }
    return results;
  }

  // Gathers across nodes, puts the pieces in rank order, and gathers within the node.
  [[nodiscard]] PerRank gather_in_two_levels(const PerRank& pieces) const {
    const Index node_size = std::min(node_size_of(config_), shards_.size);
    const Mesh shard_group({{"node", shards_.size / node_size}, {"local", node_size}});
    const MeshAxis& nodes = shard_group.axis("node");
    const MeshAxis& local = shard_group.axis("local");
    PerRank all = run_.group.all_gather(run_.group.all_gather(pieces, nodes), local);
    if (run_.injects(Cause::shard_order)) return all;
    return from_each(all, [&](const Tensor& pieces_by_node) {
      std::vector<Tensor> ordered;
      ordered.reserve(shards_.size);
      for (Index rank = 0; rank < shards_.size; ++rank) {
        ordered.push_back(slice(pieces_by_node, 0,
                                chunk(pieces_by_node.size(), shards_.size,
                                      (local.position(rank) * nodes.size) + nodes.position(rank))));
      }
      return concatenate(ordered, 0);
    });
  }

  // One coalesced gather carries every parameter's piece.
  void gather_parameters() {
    const Strings names = names_after("param.", operands_);
    const PerRank gathered = gather_in_two_levels(run_.each_rank([&](Index slot, Index rank) {
      std::vector<Tensor> pieces;
      ranks_.resize(slot + 1);
      // Here shard-order is planted in the gather, not in what a rank holds.
      const Index position = shards_.position(rank);
      const Index shard =
          run_.injects(Cause::duplicate_shard) ? run_.shard_held_by(position) : position;
      for (const auto& name : names) {
        const Tensor& parameter = operands_.at("param." + name);
        const Tensor flat = evenly_padded(parameter);
        pieces.push_back(slice(flat, 0, chunk(flat.size(), shards_.size, shard)));
        ranks_[slot]["param." + name] = run_.ranks() == 1 ? parameter : pieces.back();
      }
      return concatenate(pieces, 0);
    }));
    Index offset = 0;
    for (const auto& name : names) {
      const Tensor& parameter = operands_.at("param." + name);
      const Index each = ceil_div(parameter.size(), shards_.size);
      store(ranks_, "gathered." + name, from_each(gathered, [&](const Tensor& all) {
              const Tensor by_rank = all.reshaped({shards_.size, all.size() / shards_.size});
              return slice(slice(by_rank, 1, {offset, each}).flattened(), 0, {0, parameter.size()})
                  .reshaped(parameter.shape());
            }));
      offset += each;
    }
  }

  // One rank sees every batch: it adds their gradients in fp32 and rounds once.
  [[nodiscard]] PerRank unsharded_average(const Tensor& local) const {
    const Shape shape(local.shape().begin() + 1, local.shape().end());
    const Tensor sum = run_.column_sums(local.reshaped({local.extent(0), element_count(shape)}));
    return {divided(sum, config_[kRanks], accumulation_dtype()).reshaped(shape).in_memory()};
  }

  static Tensor divided(const Tensor& tensor, Index divisor, DType dtype) {
    return mapped(tensor, dtype, [by = static_cast<float>(divisor)](float* values, Index count) {
      for (Index i = 0; i < count; ++i) values[i] /= by;
    });
  }

  [[nodiscard]] PerRank averaged(PerRank parts, const MeshAxis& axis, bool scatter) const {
    const auto divide = [&] {
      for (auto& part : parts) part = divided(part, axis.size, part.dtype());
    };
    const Reduction reduction{axis, run_[kOrder]};
    if (config_[kPreDivide]) divide();
    parts = scatter ? run_.group.reduce_scatter(parts, reduction)
                    : run_.group.all_reduce(parts, reduction);
    if (!config_[kPreDivide]) divide();
    return parts;
  }

  [[nodiscard]] PerRank sharded_average(const Tensor& local) const {
    const DType wire = run_.reduction_dtype(storage_of(config_[kDtype]));
    const auto loss_scale = static_cast<float>(config_[kLossScale]);
    const Index steps = run_[kMicroBatches];
    const bool skip_sum = run_.injects(Cause::missing_reduction);
    PerRank total;
    for (Index step = 0; step < steps; ++step) {
      PerRank pieces = run_.each_rank([&](Index, Index rank) {
        return scaled(evenly_padded(slice(local, 0, {(rank * steps) + step, 1})), loss_scale, wire);
      });
      if (skip_sum && replicas_.size == 1) {
        pieces =
            run_.each_rank([&](Index slot, Index) { return run_.shard(pieces[slot], 0)[slot]; });
      } else {
        pieces = averaged(pieces, shards_, true);
      }
      total = step == 0 ? converted(pieces, accumulation_dtype())
                        : run_.each_rank([&](Index slot, Index) {
                            return added(total[slot], pieces[slot], accumulation_dtype());
                          });
    }
    if (!skip_sum) total = averaged(total, replicas_, false);
    return run_.each_rank([&](Index slot, Index) {
      return scaled(total[slot], 1 / loss_scale, accumulation_dtype()).in_memory();
    });
  }

  Execution& run_;
  const Case& config_;
  const TensorMap& operands_;
  MeshAxis shards_;
  MeshAxis replicas_;
  Ranks ranks_;
};

}  // namespace

Ranks execute_grad_sync(Execution& run, const TensorMap& operands) {
  const Case& c = run.config;
  Ranks ranks =
      GradSync(run, operands, sync_mesh(run.ranks(), std::min(shard_size_of(c), run.ranks())))
          .execute();
  if (!is_hierarchical(c)) return ranks;
  // The same gradients with every rank in one shard group, and without the fault.
  run.remove_fault();
  const Ranks flat = GradSync(run, operands, sync_mesh(run.ranks(), run.ranks())).execute();
  for (std::size_t slot = 0; slot < ranks.size(); ++slot) {
    for (const auto& [name, tensor] : flat[slot]) {
      if (!name.starts_with("param.") && !name.starts_with("gathered."))
        ranks[slot][kFlatPrefix + name] = tensor;
    }
  }
  return ranks;
}

}  // namespace shardiff
