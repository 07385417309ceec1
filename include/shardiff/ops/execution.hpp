#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardiff/backend/backend.hpp"
#include "shardiff/collective/group.hpp"
#include "shardiff/ops/options.hpp"

namespace shardiff {

// The named tensors of each rank that this process hosts.
using Ranks = std::vector<TensorMap>;

struct GemmRecord {
  std::string layer;
  Pass pass;
  Index m;
  Index n;
  Index k;
  Algorithm algorithm;
};

// A fault that --inject can plant, and the layer that it goes into if the operator has several.
struct Fault {
  Cause cause;
  std::string_view layer{};
};

// One side of a run: where it computes, how, and with which planted fault.
class Execution {
 public:
  Execution(const Case& what, RunSide which, Backend& device, Group& ranks);

  const Case& config;
  RunSide side;
  Backend& backend;
  Group& group;
  std::vector<GemmRecord> gemms;  // one for each distinct shape
  std::string layer;              // the one that is running, if the operator has several

  // This side's value of an option.
  template <class T>
  [[nodiscard]] const T& operator[](const Option<T>& option) const {
    return config.on(side, option);
  }
  [[nodiscard]] Index ranks() const { return group.size(); }
  // Calls `work` with each hosted rank's position in a PerRank, and its rank.
  [[nodiscard]] PerRank each_rank(const std::function<Tensor(Index slot, Index rank)>& work) const;
  [[nodiscard]] PerRank replicate(const Tensor& tensor) const;
  [[nodiscard]] PerRank shard(const Tensor& tensor, int dim) const;

  // Runs a GEMM, and records its algorithm.
  [[nodiscard]] Tensor multiply(const Gemm& gemm);
  // Column sums in fp32, in blocks of 32 rows and then block by block. `rows` gives a batch's
  // normalised input, if the terms are to be multiplied by it.
  struct RowBatch {
    std::vector<float> x;
    NormalisedRows rows;
  };
  [[nodiscard]] Tensor column_sums(const Tensor& dy,
                                   const std::function<RowBatch(Range)>& rows = {}) const;
  // All-reduces, or reduce-scatters by rows, in `wire` or the reduction's dtype. The result stays
  // in it.
  [[nodiscard]] PerRank sum_over_ranks(PerRank parts, bool scatter = false,
                                       std::optional<DType> wire = {}) const;

  void plant(const Fault& fault) { fault_ = fault; }
  void remove_fault() { fault_.reset(); }
  // Whether that fault is planted in the layer that is running.
  [[nodiscard]] bool injects(Cause cause) const;
  // The fault's size, if --inject gives one.
  [[nodiscard]] double fault_size(double usual) const;
  // These return their argument unchanged without the fault that they plant.
  [[nodiscard]] Index shard_held_by(Index rank) const;
  [[nodiscard]] Tensor loaded_weight(const Tensor& weight) const;
  [[nodiscard]] PerRank delivered(PerRank results) const;
  [[nodiscard]] DType square_dtype() const {
    return injects(Cause::out_of_range) ? DType::fp16 : DType::fp32;
  }
  [[nodiscard]] Tensor kernel_operand(const Tensor& operand) const;
  [[nodiscard]] DType reduction_dtype(DType usual) const;

 private:
  std::optional<Fault> fault_;
};

void store(Ranks& ranks, const std::string& name, const PerRank& tensors);
[[nodiscard]] PerRank converted(const PerRank& tensors, DType dtype);

// a + b in fp32, rounded to `dtype`. A vector b is added to every row.
[[nodiscard]] Tensor added(const Tensor& a, const Tensor& b, DType dtype);

// Rows of a matrix, widened.
[[nodiscard]] std::vector<float> read_rows(const Tensor& matrix, Range rows);
inline In span_of(const std::vector<float>& values) { return {values.data(), std::ssize(values)}; }
inline In span_of(const std::vector<float>& values, Range part) {
  return {values.data() + part.begin, part.size};
}
inline Out output_span(std::vector<float>& values, Range part) {
  return {values.data() + part.begin, part.size};
}
inline Out output_span(std::vector<float>& values) { return {values.data(), std::ssize(values)}; }

// The tensor with one element replaced.
[[nodiscard]] Tensor with_element(const Tensor& tensor, Index at, float value);

}  // namespace shardiff
