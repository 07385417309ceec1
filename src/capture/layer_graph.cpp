#include <algorithm>
#include <ranges>

#include "shardiff/capture/capture.hpp"
#include "shardiff/capture/sums.hpp"
#include "shardiff/capture/walks.hpp"

namespace shardiff {
namespace {

// As without twins, each value follows from the one before.
class LayerChain {
 public:
  LayerChain(const TensorMap& tensors, StepGraph& graph)
      : tensors_(tensors), graph_(graph), rank_(graph.rank_count()) {
    graph.global_ranks.push_back(rank_);
  }

  void add(const std::vector<Layer>& layers) {
    using enum StepValue::Role;
    std::vector<std::pair<const Layer*, Index>> calls;
    for (const Layer& layer : layers) {
      if (!tensors_.contains(layer.prefix + "output")) continue;
      const Index call = calls.emplace_back(&layer, add_call(module_of(layer.name))).second;
      add_value(call, input, layer.prefix + "input");
      add_value(call, output, layer.prefix + "output");
      for (const char* role : {"weight", "bias"}) add_start(layer, role);
    }
    for (const auto& [layer, call] : calls | std::views::reverse) {
      add_value(call, grad_output, layer->prefix + "grad_output");
      add_value(call, grad_input, layer->prefix + "grad_input");
    }
    // What clipping was given shows a hook on a parameter's gradient.
    for (const Layer& layer : layers) {
      for (const auto& name : names_after(layer.prefix + "grad.", tensors_))
        add_value(add_call(name), grad_input, layer.prefix + "grad." + name);
    }
  }

 private:
  Index add_node(StepNode::Kind kind, Index record, std::vector<Index> inputs) {
    graph_.nodes.push_back(
        {.rank = rank_, .kind = kind, .inputs = std::move(inputs), .record = record});
    return std::ssize(graph_.nodes) - 1;
  }

  // The code beside any layer may have a ReLU.
  Index add_call(const std::string& module) {
    const Index node = add_node(StepNode::Kind::event, std::ssize(graph_.events), {});
    graph_.events.push_back(
        {.rank = rank_, .kind = StepEvent::Kind::kink, .module = module, .node = node});
    graph_.calls.push_back({rank_, module});
    return std::ssize(graph_.calls) - 1;
  }

  void add_value(Index call, StepValue::Role role, const std::string& name) {
    const auto tensor = tensors_.find(name);
    if (tensor == tensors_.end() || tensor->second.size() == 0) return;
    latest_ = {add_node(StepNode::Kind::value, std::ssize(graph_.values), latest_)};
    StepValue value{.rank = rank_, .call = call, .role = role, .node = latest_.front()};
    summarise_value(tensor->second, value, graph_);
    graph_.values.push_back(std::move(value));
  }

  void add_start(const Layer& layer, const std::string& role) {
    const auto found = tensors_.find(layer.prefix + role);
    if (found == tensors_.end() || layer.name != module_of(layer.name)) return;
    const Tensor& tensor = found->second;
    ShardSummary start{.rank = rank_,
                       .start = std::ssize(graph_.ends),
                       .count = tensor.size(),
                       .shape = tensor.shape(),
                       .dtype = torch_name(tensor.dtype()),
                       .sums = end_sums_of(tensor, tensor),
                       .names = {layer.name + '.' + role},
                       .holds = torch_name(tensor.dtype())};
    if (tensor.size() > 0 && tensor.dimensions() == 1) {
      start.whole.resize(tensor.size());
      tensor.read(0, tensor.size(), start.whole.data());
    } else if (tensor.size() > 0 && tensor.dimensions() == 2) {
      start.stored_margins = margins_of(tensor, graph_);
    }
    graph_.ends.push_back(std::move(start));
  }

  const TensorMap& tensors_;
  StepGraph& graph_;
  Index rank_;
  std::vector<Index> latest_;
};

}  // namespace

StepGraph graph_of_layers(const Capture& capture) {
  StepGraph graph{.has_twins = false};
  for (const TensorMap& tensors : capture.ranks) LayerChain(tensors, graph).add(capture.layers);
  // The first gradient to enter is that of the logits, which is largest at each target's id.
  const auto first = std::ranges::find_if(graph.values, &StepValue::is_backward);
  if (capture.graph) graph.vocabulary = vocabulary_sizes(*capture.graph);
  if (first != graph.values.end()) graph.vocabulary.insert(first->width());
  link_graph(graph);
  return graph;
}

}  // namespace shardiff
