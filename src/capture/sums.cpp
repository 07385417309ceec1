#include "shardiff/capture/sums.hpp"

#include <bit>
#include <cmath>

namespace shardiff {
namespace {

// Returns the number, or zero in place of NaN and infinity.
double add_to(Totals& totals, double number) {
  totals.bits += std::bit_cast<std::int32_t>(static_cast<float>(number));
  if (!std::isfinite(number)) {
    ++totals.non_finite;
    return 0;
  }
  totals.magnitudes += std::abs(number);
  totals.squares += number * number;
  return number;
}

double scattered_weight(Index column) {
  const Index place = (column + 1) % 65521;
  return (static_cast<double>(place * place % 65521 * 40503 % 65536) / 32768) - 1;
}

// The low byte of the number in bf16, rounded to the nearest and then to even.
std::size_t key_of_start(float number) {
  const auto bits = std::bit_cast<std::uint32_t>(number);
  return ((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U) & 0xffU;
}

}  // namespace

void summarise_value(const Tensor& tensor, StepValue& value, StepGraph& graph) {
  const auto rows = std::make_shared<std::vector<RowSums>>(tensor.rows());
  const auto columns = std::make_shared<std::vector<double>>(tensor.cols());
  std::vector<double> numbers(tensor.cols());
  for (Index first = 0; RowSums& row : *rows) {
    tensor.read(first, tensor.cols(), numbers.data());
    first += tensor.cols();
    for (Index column = 0; column < tensor.cols(); ++column) {
      const double number = add_to(row.totals, numbers[column]);
      row.by_column[column % kColumnClasses] += number;
      row.scattered += number * scattered_weight(column);
      (*columns)[column] += number;
    }
  }
  value.shape = tensor.shape();
  value.dtype = torch_name(tensor.dtype());
  value.rows = *rows;
  value.columns = *columns;
  graph.memory.insert(graph.memory.end(), {rows, columns});
}

Margins margins_of(const Tensor& matrix, StepGraph& graph) {
  const auto sums = std::make_shared<std::vector<double>>(matrix.rows() + matrix.cols());
  std::vector<double> numbers(matrix.cols());
  for (Index row = 0; row < matrix.rows(); ++row) {
    matrix.read(row * matrix.cols(), matrix.cols(), numbers.data());
    for (Index column = 0; column < matrix.cols(); ++column) {
      const double number = std::isfinite(numbers[column]) ? numbers[column] : 0;
      (*sums)[row] += number;
      (*sums)[matrix.rows() + column] += number;
    }
  }
  graph.memory.push_back(sums);
  return {matrix.shape(), *sums};
}

EndSums end_sums_of(const Tensor& tensor, const Tensor& start) {
  constexpr Index kRun = 4096;
  EndSums sums;
  std::vector<double> numbers(kRun);
  std::vector<float> firsts(kRun);
  for (Index first = 0; first < tensor.size(); first += kRun) {
    const Index count = std::min(kRun, tensor.size() - first);
    tensor.read(first, count, numbers.data());
    start.read(first, count, firsts.data());
    for (Index i = 0; i < count; ++i) {
      const double number = add_to(sums.totals, numbers[i]);
      sums.by_key[key_of_start(firsts[i])] += number;
      sums.by_position[(first + i) % kPositionClasses] += number;
    }
  }
  return sums;
}

std::string torch_name(DType dtype) {
  const std::map<DType, std::string> names{
      {DType::fp64, "float64"},  {DType::fp32, "float32"},     {DType::fp16, "float16"},
      {DType::bf16, "bfloat16"}, {DType::e5m2, "float8_e5m2"}, {DType::e4m3, "float8_e4m3fn"}};
  return names.contains(dtype) ? names.at(dtype) : std::string(name_of(dtype));
}

}  // namespace shardiff
