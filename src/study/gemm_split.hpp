#pragma once

#include "shardiff/ops/linear/algorithm_classes.hpp"
#include "shardiff/study/algos.hpp"

// One matrix product and its shards: whether they get the same bits, and what would make them.
namespace shardiff {

struct GemmShard {
  Range m;
  Range n;
  Range k;
};

class GemmSplit {
 public:
  // `operands` are those of a linear layer. The case gives each side's settings.
  GemmSplit(const Case& config, Pass pass, const TensorMap& operands);

  [[nodiscard]] GemmShard whole() const;
  [[nodiscard]] bool splits_k() const;
  // Whether the default algorithms give the shards the full result's bits.
  [[nodiscard]] bool defaults_agree(Backend& backend) const;
  // Adds the studies of the whole and of each shard, and their answer. `find_nearby` is asked for
  // another size, if they differ.
  void study(Backend& backend, const ClassSearch& search,
             const std::function<std::string()>& find_nearby, AlgorithmStudy& into) const;

  std::vector<GemmShard> shards;

 private:
  [[nodiscard]] Gemm gemm(bool cancels, const std::optional<GemmShard>& shard) const;

  const Case& config_;
  Gemm ordinary_;
  Gemm cancelling_;
  std::optional<Tensor> bias_;
};

// The verdict and the notes, once all studies are there.
void sum_up_classes(AlgorithmStudy& study, bool is_simulated);

}  // namespace shardiff
