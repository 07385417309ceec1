#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "../support.hpp"
#include "shardiff/capture/sums.hpp"

// Builds the graph of a small program by hand, as the recorder would from a shadow run.
namespace shardiff {

struct Matrix {
  Index rows = 0;
  Index cols = 0;
  std::vector<double> values{};
  std::vector<Index> nodes{};  // that last wrote it

  [[nodiscard]] double at(Index row, Index col) const { return values[(row * cols) + col]; }
  [[nodiscard]] Tensor tensor() const {
    return {DType::fp64, {rows, cols}, [own = values](Index begin, Index count, std::byte* out) {
              std::memcpy(out, own.data() + begin, count * sizeof(double));
            }};
  }
};

inline Matrix matrix_of(Index rows, Index cols, const std::function<double(Index, Index)>& value) {
  Matrix matrix{rows, cols};
  for (Index i = 0; i < rows * cols; ++i) matrix.values.push_back(value(i / cols, i % cols));
  return matrix;
}

inline Matrix random_matrix(Index rows, Index cols, const std::string& name) {
  const Tensor drawn = normal(DType::fp32, {rows, cols}, name);
  return matrix_of(rows, cols, [&](Index i, Index j) { return drawn.at((i * cols) + j); });
}

inline Matrix transposed(const Matrix& a) {
  Matrix result = matrix_of(a.cols, a.rows, [&](Index i, Index j) { return a.at(j, i); });
  result.nodes = a.nodes;
  return result;
}

inline Matrix rows_of(const Matrix& a, Index part, Index parts) {
  const Index rows = a.rows / parts;
  return matrix_of(rows, a.cols, [&](Index i, Index j) { return a.at((part * rows) + i, j); });
}

// What each rank sent to each collective. The ranks run one after another, so a program is run
// again until all of it has arrived.
using Mailbox = std::map<std::string, std::map<Index, Matrix>>;

class RankBuilder {
 public:
  using Role = StepValue::Role;
  StepNode::Phase phase = StepNode::Phase::forward;

  RankBuilder(StepGraph& graph, Mailbox& mailbox)
      : graph_(graph), mailbox_(mailbox), rank_(graph.rank_count()) {
    graph.global_ranks.push_back(rank_);
  }

  [[nodiscard]] Index rank() const { return rank_; }

  Index enter(const std::string& module, const std::string& class_name) {
    graph_.calls.push_back(
        {.rank = rank_, .module = module, .parent = call_, .class_name = class_name});
    return call_ = std::ssize(graph_.calls) - 1;
  }
  void leave() { call_ = graph_.calls[call_].parent; }
  void resume(Index call) { call_ = call; }

  Matrix value(Role role, Matrix x) {
    x.nodes = {add_node(StepNode::Kind::value, "", 0, x.nodes, std::ssize(graph_.values))};
    StepValue value{.rank = rank_, .call = call_, .role = role, .node = x.nodes.front()};
    summarise_value(x.tensor(), value, graph_);
    graph_.values.push_back(std::move(value));
    return x;
  }

  Matrix product(Index line, const Matrix& a, const Matrix& b) {
    return result("aten::mm", line, a, b, matrix_of(a.rows, b.cols, [&](Index i, Index j) {
                    double sum = 0;
                    for (Index k = 0; k < a.cols; ++k) sum += a.at(i, k) * b.at(k, j);
                    return sum;
                  }));
  }

  Matrix times(Index line, const Matrix& a, const Matrix& b) {
    return result("aten::mul", line, a, b, matrix_of(a.rows, a.cols, [&](Index i, Index j) {
                    return a.at(i, j) * b.at(i, j);
                  }));
  }

  Matrix divide(Index line, const Matrix& a, double divisor) {
    return result("aten::div", line, a, {}, matrix_of(a.rows, a.cols, [&](Index i, Index j) {
                    return a.at(i, j) / divisor;
                  }));
  }

  // The twin begins again at the real values, which are in fp32.
  Matrix lose_twin(Matrix x) {
    for (double& number : x.values) number = static_cast<float>(number);
    x.nodes = {add_node(StepNode::Kind::event, "", 0, x.nodes, std::ssize(graph_.events))};
    graph_.events.push_back({.rank = rank_,
                             .kind = StepEvent::Kind::lost,
                             .what = "a kernel",
                             .module = graph_.calls[call_].module,
                             .dtype = "float32",
                             .node = x.nodes.front()});
    return x;
  }

  Matrix all_reduce(Index line, const Matrix& x) {
    const std::string key = std::to_string(collectives_++);
    auto& sent = mailbox_[key];
    sent[rank_] = x;
    Matrix sum = matrix_of(x.rows, x.cols, [&](Index i, Index j) {
      double total = 0;
      for (const auto& [rank, each] : sent) total += each.at(i, j);
      return total;
    });
    sum.nodes = {add_node(StepNode::Kind::collective, "c10d::allreduce_", line, x.nodes,
                          std::ssize(graph_.collectives))};
    graph_.collectives.push_back({sum.nodes.front(), key, {0, 1}});
    return with_sums(std::move(sum));
  }

  Index parameter(const std::string& name, const Matrix& start) {
    add_end(ShardSummary::Kind::parameter, std::ssize(graph_.ends), start, start).names = {name};
    return graph_.ends.back().start;
  }

  // `arrived` is what autograd gave the parameter, and `settled` what its .grad holds in the end.
  void gradient(Index parameter, const Matrix& start, const Matrix& arrived,
                const Matrix& settled) {
    ShardSummary& end = add_end(ShardSummary::Kind::gradient, parameter, start, settled);
    end.arrived = arrived.nodes;
    end.inputs = end.unclipped = settled.nodes;
  }

 private:
  template <class Item>
  static Index number_in(std::vector<Item>& all, const Item& item) {
    if (std::ranges::count(all, item) == 0) all.push_back(item);
    return std::ranges::find(all, item) - all.begin();
  }

  Index add_node(StepNode::Kind kind, const std::string& name, Index line,
                 std::vector<Index> inputs, Index record = -1) {
    const Index frame = number_in(graph_.frames, {"model.py", line, "step"});
    graph_.nodes.push_back({rank_, kind, number_in(graph_.operators, name),
                            number_in(graph_.stacks, {frame}), call_, phase, 0, std::move(inputs),
                            std::nullopt, record});
    return std::ssize(graph_.nodes) - 1;
  }

  Matrix result(const std::string& name, Index line, const Matrix& a, const Matrix& b,
                Matrix made) {
    std::vector<Index> inputs = a.nodes;
    inputs.insert(inputs.end(), b.nodes.begin(), b.nodes.end());
    made.nodes = {add_node(StepNode::Kind::result, name, line, std::move(inputs))};
    return with_sums(std::move(made));
  }

  Matrix with_sums(Matrix x) {
    OperatorSums sums{{x.rows, x.cols}};
    for (Index i = 0; const double number : x.values) {
      sums.sum += number;
      sums.squares += number * number;
      sums.wave += number * wave_turn(1, i / x.cols) * wave_turn(0, i % x.cols);
      ++i;
    }
    graph_.nodes[x.nodes.front()].sums = sums;
    return x;
  }

  ShardSummary& add_end(ShardSummary::Kind kind, Index start, const Matrix& first,
                        const Matrix& x) {
    return graph_.ends.emplace_back(ShardSummary{.rank = rank_,
                                                 .kind = kind,
                                                 .start = start,
                                                 .count = x.rows * x.cols,
                                                 .shape = {x.rows, x.cols},
                                                 .dtype = "float32",
                                                 .sums = end_sums_of(x.tensor(), first.tensor()),
                                                 .stored_margins = margins_of(x.tensor(), graph_),
                                                 .holds = "float32"});
  }

  StepGraph& graph_;
  Mailbox& mailbox_;
  Index rank_;
  Index call_ = -1;
  Index collectives_ = 0;
};

inline StepGraph build_graph(Index ranks, const std::function<void(RankBuilder&)>& program) {
  constexpr int kLongestChainOfCollectives = 2;
  Mailbox mailbox;
  StepGraph graph;
  for (int round = 0; round <= kLongestChainOfCollectives; ++round) {
    graph = {};
    for (Index rank = 0; rank < ranks; ++rank) {
      RankBuilder builder(graph, mailbox);
      program(builder);
    }
  }
  link_graph(graph);
  return graph;
}

}  // namespace shardiff
