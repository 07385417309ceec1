#include "shardiff/ops/execution.hpp"

#include <algorithm>

#include "shardiff/ops/operands.hpp"

namespace shardiff {

Execution::Execution(const Case& what, RunSide which, Backend& device, Group& ranks)
    : config(what), side(which), backend(device), group(ranks) {}

PerRank Execution::each_rank(const std::function<Tensor(Index, Index)>& work) const {
  const Range hosted = group.hosted();
  PerRank results;
  for (Index slot = 0; slot < hosted.size; ++slot)
    results.push_back(work(slot, hosted.begin + slot));
  return results;
}

PerRank Execution::replicate(const Tensor& tensor) const {
  return each_rank([&](Index, Index) { return tensor; });
}

PerRank Execution::shard(const Tensor& tensor, int dim) const {
  return each_rank([&](Index, Index rank) {
    return slice(tensor, dim, chunk(tensor.extent(dim), ranks(), rank));
  });
}

Tensor Execution::multiply(const Gemm& gemm) {
  if (gemm.m() == 0 || gemm.n() == 0 || gemm.k() == 0) {
    const Tensor zeros = filled(gemm.out, {gemm.m(), gemm.n()}, 0);
    return gemm.bias ? added(zeros, *gemm.bias, gemm.out) : gemm.addend.value_or(zeros);
  }
  GemmResult result = backend.gemm(gemm);
  const GemmRecord record{layer,    gemm.pass, gemm.m(),
                          gemm.n(), gemm.k(),  std::move(result.algorithm)};
  const auto identity = [](const GemmRecord& r) {
    return std::tie(r.layer, r.pass, r.m, r.n, r.k, r.algorithm.name);
  };
  if (std::ranges::count(gemms, identity(record), identity) == 0) gemms.push_back(record);
  return result.values;
}

Tensor Execution::column_sums(const Tensor& dy, const std::function<RowBatch(Range)>& rows) const {
  const Index cols = dy.cols();
  std::vector<float> total(cols);
  std::vector<float> blocks(ceil_div(dy.rows(), kColumnBlockRows) * cols);
  backend.for_each_batch(cols == 0 ? 0 : dy.rows(), cols, kColumnBlockRows, [&](Range batch) {
    const auto terms = read_rows(dy, batch);
    const RowBatch normalised = rows ? rows(batch) : RowBatch{.rows = {.cols = cols}};
    backend.launch(
        ColumnSums{normalised.rows, span_of(terms),
                   output_span(blocks, {batch.begin / kColumnBlockRows * cols,
                                        ceil_div(batch.size, kColumnBlockRows) * cols})});
  });
  for (Index first = 0; first < std::ssize(blocks); first += cols) {
    for (Index col = 0; col < cols; ++col) total[col] += blocks[first + col];
  }
  return Tensor::from(DType::fp32, {cols}, total);
}

PerRank Execution::sum_over_ranks(PerRank parts, bool scatter, std::optional<DType> wire) const {
  if (ranks() == 1) return parts;
  if (injects(Cause::missing_reduction)) {
    return each_rank(
        [&](Index slot, Index) { return scatter ? shard(parts[slot], 0)[slot] : parts[slot]; });
  }
  parts = converted(parts, wire.value_or(reduction_dtype(parts.front().dtype())));
  const ReduceOrder order = (*this)[kInvariant] ? ReduceOrder::pairwise : (*this)[kOrder];
  return scatter ? scatter_rows_of_sum(group, parts, order)
                 : group.all_reduce(parts, {group.everyone(), order});
}

void store(Ranks& ranks, const std::string& name, const PerRank& tensors) {
  if (ranks.size() < tensors.size()) ranks.resize(tensors.size());
  for (std::size_t slot = 0; slot < tensors.size(); ++slot) ranks[slot][name] = tensors[slot];
}

PerRank converted(const PerRank& tensors, DType dtype) {
  PerRank results;
  for (const auto& tensor : tensors) {
    // Replicas that are one object stay one, which spares comparing them.
    const Tensor& first = tensors.front();
    const bool repeated = !results.empty() && tensor.data() && tensor.data() == first.data() &&
                          tensor.shape() == first.shape();
    if (tensor.dtype() == dtype) {
      results.push_back(tensor);
    } else {
      results.push_back(repeated ? results.front() : converted(tensor, dtype).in_memory());
    }
  }
  return results;
}

Tensor added(const Tensor& a, const Tensor& b, DType dtype) {
  return Tensor::generate(dtype, a.shape(), [&](Index begin, Index count, float* out) {
    std::vector<float> terms(count);
    for (Index done = 0; done < count;) {
      const Index at = (begin + done) % b.size();
      const Index run = std::min(b.size() - at, count - done);
      b.read(at, run, &terms[done]);
      done += run;
    }
    a.read(begin, count, out);
    std::transform(out, out + count, terms.begin(), out, std::plus{});
  });
}

std::vector<float> read_rows(const Tensor& matrix, Range rows) {
  std::vector<float> values(rows.size * matrix.cols());
  matrix.read(rows.begin * matrix.cols(), std::ssize(values), values.data());
  return values;
}

Tensor with_element(const Tensor& tensor, Index at, float value) {
  return Tensor::generate(tensor.dtype(), tensor.shape(),
                          [&](Index begin, Index count, float* out) {
                            tensor.read(begin, count, out);
                            if (at >= begin && at < begin + count) out[at - begin] = value;
                          });
}

}  // namespace shardiff
