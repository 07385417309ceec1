// Reads one rank's summaries, and checks that every number in them points at something.
#include "read_graph.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

template <class Enum>
Enum position_in(std::initializer_list<std::string_view> words, const std::string& word) {
  const auto* found = std::ranges::find(words, word);
  if (found == words.end()) throw InputError("'{}' is unknown here", word);
  return static_cast<Enum>(found - words.begin());
}

// A tensor of fp64 numbers, as the structs that they are.
template <class Sums>
std::span<const Sums> sums_in(const TensorMap& tensors, const std::string& name, StepGraph& graph) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return {};
  const Tensor& tensor = found->second;
  if (tensor.dtype() != DType::fp64 || tensor.byte_count() % sizeof(Sums) != 0)
    throw InputError("{} has the wrong dtype or size", name);
  const auto sums = std::make_shared<std::vector<Sums>>(tensor.byte_count() / sizeof(Sums));
  if (!sums->empty()) tensor.copy(0, tensor.size(), reinterpret_cast<std::byte*>(sums->data()));
  graph.memory.push_back(sums);
  return *sums;
}

Index whole_number(double number) {
  if (!(number >= 0 && number < 0x1p53)) throw InputError("{} is no index", number);
  return static_cast<Index>(number);
}

struct StoredRow {
  std::array<double, kColumnClasses> by_column;
  double scattered;
  Totals totals;
};

// Takes a tensor's margins from the front of `rest`.
std::span<const double> take_margins(const Shape& shape, std::span<const double>& rest) {
  const auto all = rest;
  for (const Index extent : shape)
    rest = rest.subspan(1 + within(extent - 1, std::ssize(rest), "margin"));
  return all.first(all.size() - rest.size());
}

RecordedPlacement placement_from(const Json& entry, const Shape& local) {
  RecordedPlacement placement{entry.at("whole"), entry.at("offset")};
  if (placement.whole.size() != local.size() || placement.offset.size() != local.size())
    throw InputError("a placement does not fit the shape {}", shape_text(local));
  return placement;
}

// A table of int64, read from its beginning.
class Integers {
 public:
  Integers(const TensorMap& tensors, const std::string& name) : name_(name) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.dtype() != DType::int64)
      throw InputError("it lacks the integers {}", name);
    numbers_.resize(found->second.size());
    if (!numbers_.empty())
      found->second.copy(0, found->second.size(), reinterpret_cast<std::byte*>(numbers_.data()));
  }

  [[nodiscard]] bool has_more() const { return next_ < std::ssize(numbers_); }
  Index take() { return numbers_[within(next_++, std::ssize(numbers_), name_ + " entry")]; }
  // A count, and then that many numbers from `from`.
  std::vector<Index> take_list(Integers& from) {
    std::vector<Index> list(within(take(), std::ssize(from.numbers_) + 1, "count"));
    for (Index& number : list) number = from.take();
    return list;
  }

 private:
  std::string name_;
  std::vector<Index> numbers_;
  Index next_ = 0;
};

// A rank numbers its own records from 0. These are where they begin among those of all ranks.
class RankReader {
 public:
  RankReader(StepGraph& graph, const Json& step, const TensorMap& tensors)
      : graph_(graph),
        step_(step),
        tensors_(tensors),
        rank_(graph.rank_count()),
        nodes_(std::ssize(graph.nodes)),
        stacks_(std::ssize(graph.stacks)),
        calls_(std::ssize(graph.calls)),
        values_(std::ssize(graph.values)),
        ends_(std::ssize(graph.ends)) {}

  void read(std::vector<StepNode> nodes, Index global_rank) {
    read_stacks();
    add_nodes(std::move(nodes));
    read_collectives(global_rank);
    read_events();
    read_calls();
    read_values();
    read_ends();
    for (const auto& entry : step_.at("unread"))
      graph_.unread.push_back(
          {rank_, entry.at("name"), step_of(entry),
           position_in<UnreadEnd::Why>({"flat", "scattered", "freed", "shape", "update"},
                                       entry.at("why"))});
    for (const auto& group : step_.value("groups", Json::array()))  // format 2 has no more of them
      graph_.groups.insert(group.get<std::vector<Index>>());
    read_attentions();
    read_terms();
    read_updates();
    read_dropouts();
    read_gemms();
    read_form_checks();
    read_logits();
    for (const auto& [node, unit, error] :
         sums_in<std::array<double, 3>>(tensors_, "/node_errors", graph_)) {
      StepNode& own = graph_.nodes[node_at(whole_number(node))];
      own.unit = unit;
      own.error = error;
    }
    for (const auto& entry : step_.value("flips", Json::array()))
      graph_.flips.push_back(
          {call_at(entry.at("call")), entry.at("row"), entry.at("real"), entry.at("twin")});
    if (step_.contains("probes")) read_probes(step_["probes"]);
    for (const auto& entry : step_.at("losses"))
      graph_.losses.push_back({step_of(entry), entry.at("real"), entry.at("twin"),
                               entry.at("dtype"), rank_, nodes_in(entry, "inputs"),
                               entry.value("complete", false)});
    for (const auto& entry : step_.at("axes"))
      graph_.axes[entry.at("ranks")].insert(entry.at("name").get<std::string>());
  }

 private:
  static Index step_of(const Json& entry) { return within(entry.at("step"), kMostSteps, "step"); }

  [[nodiscard]] std::optional<Tensor> tensor_named(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] Index node_at(Index number) const {
    return nodes_ + within(number, std::ssize(graph_.nodes) - nodes_, "node");
  }

  [[nodiscard]] std::vector<Index> nodes_in(const Json& entry, const char* key) const {
    auto numbers = entry.value(key, std::vector<Index>{});
    for (Index& number : numbers) number = node_at(number);
    return numbers;
  }

  [[nodiscard]] Index stack_at(Index number) const {
    return stacks_ + within(number, std::ssize(graph_.stacks) - stacks_, "stack");
  }

  [[nodiscard]] Index call_at(Index number) const {
    return number < 0 ? -1 : calls_ + within(number, std::ssize(step_["calls"]), "call");
  }

  // The node of a value, an event or a collective, which learns that record's number.
  Index claim_node(const Json& entry, StepNode::Kind kind, Index record) {
    const Index number = node_at(entry.at("node"));
    StepNode& node = graph_.nodes[number];
    if (node.kind != kind || node.record >= 0) throw InputError("a node has two meanings");
    node.record = record;
    return number;
  }

  // Ranks share their frames and operators, so that equal ones have equal numbers.
  template <class Item>
  static std::vector<Index> merge_into(std::vector<Item>& all, const std::vector<Item>& own) {
    std::map<Item, Index> known;
    for (Index number = 0; const Item& item : all) known.emplace(item, number++);
    std::vector<Index> numbers;
    for (const Item& item : own) {
      const auto [entry, is_new] = known.emplace(item, std::ssize(all));
      if (is_new) all.push_back(item);
      numbers.push_back(entry->second);
    }
    return numbers;
  }

  void read_stacks() {
    std::vector<SourceFrame> frames;
    for (const auto& entry : step_.at("frames"))
      frames.push_back({entry.at("file"), entry.at("line"), entry.at("function")});
    const auto numbers = merge_into(graph_.frames, frames);
    for (std::vector<Index> stack : step_.at("stacks")) {
      for (Index& frame : stack) frame = numbers[within(frame, std::ssize(numbers), "frame")];
      graph_.stacks.push_back(std::move(stack));
    }
  }

  void add_nodes(std::vector<StepNode> nodes) {
    const auto names = merge_into(graph_.operators, step_.at("operators").get<Strings>());
    const Index calls = std::ssize(step_.at("calls"));
    for (StepNode& node : nodes) {
      node.rank = rank_;
      node.name = names[within(node.name, std::ssize(names), "operator")];
      node.stack = stack_at(node.stack);
      node.call = node.call < 0 ? -1 : calls_ + within(node.call, calls, "call");
      for (Index& input : node.inputs) input = node_at(input);  // so it is an earlier one
      graph_.nodes.push_back(std::move(node));
    }
  }

  void read_collectives(Index global_rank) {
    for (const auto& entry : step_.at("collectives")) {
      StepCollective own{
          claim_node(entry, StepNode::Kind::collective, std::ssize(graph_.collectives)),
          entry.at("key"), entry.at("group"), entry.at("sends")};
      if (!entry.at("peer").is_null()) {
        const Index peer = entry["peer"];
        own.ranks = {std::min(peer, global_rank), std::max(peer, global_rank)};
        own.receives = !own.sends;
      }
      if (!entry.at("waited").is_null())
        own.waited =
            nodes_ + within(entry["waited"], std::ssize(graph_.nodes) - nodes_ + 1, "node");
      own.takes_extreme = entry.at("reduction") == "MAX" || entry["reduction"] == "MIN";
      const std::string& name = graph_.operators[graph_.nodes[own.node].name];
      // PyTorch 2.6 does not tell the reduction.
      own.adds = entry["reduction"] == "SUM" ||
                 (entry["reduction"].is_null() && name.find("reduce") != std::string::npos);
      own.is_broadcast = name == "c10d::broadcast_";
      graph_.groups.insert(own.ranks);
      graph_.collectives.push_back(std::move(own));
    }
  }

  void read_events() {
    for (const auto& entry : step_.at("events")) {
      const Json& module = entry.at("module");
      graph_.events.push_back(
          {rank_,
           position_in<StepEvent::Kind>(
               {"lost", "imported", "exported", "constant", "random", "choice", "near-tie", "kink",
                "flipped", "fused-attention", "cast", "earlier", "early-read", "early-write",
                "rounded-integer", "overflow-check", "compiled", "singular", "table"},
               entry.at("kind")),
           entry.at("what"),
           module.is_null() ? std::nullopt : std::optional(module.get<std::string>()),
           step_of(entry), entry.at("backward"), entry.at("dtype"), entry.at("count"),
           entry.value("value", 0.0),
           claim_node(entry, StepNode::Kind::event, std::ssize(graph_.events)),
           entry.value("squares", 0.0)});
      if (const Json after = entry.value("after", Json()); !after.is_null())
        graph_.events.back().after = node_at(after);
      if (const Json stack = entry.value("stack", Json()); !stack.is_null())
        graph_.events.back().stack = stack_at(stack);
      graph_.events.back().reason = entry.value("reason", "");
      graph_.events.back().rounding = entry.value("rounding", 0.0);
    }
  }

  void read_calls() {
    for (Index number = 0; const auto& entry : step_.at("calls")) {
      const Index parent = entry.at("parent");
      graph_.calls.push_back(
          {rank_, entry.at("module"), parent < 0 ? -1 : calls_ + within(parent, number, "call"),
           entry.value("head_dim", Index{0}), entry.value("recomputed", false),
           tensor_named(fmt::format("/{}/tokens", number)),
           tensor_named(fmt::format("/{}/mask", number)),
           tensor_named(fmt::format("/{}/indices", number)),
           entry.value("settings", NamedNumbers{}), entry.at("class"), stack_at(entry.at("stack")),
           tensor_named(fmt::format("/{}/positions", number))});
      ++number;
    }
  }

  [[nodiscard]] std::span<const RowSums> read_rows() {
    StepGraph scratch;
    const auto stored = sums_in<StoredRow>(tensors_, "/rows", scratch);
    const auto errors = tensor_named("/errors");
    const auto rows = std::make_shared<std::vector<RowSums>>();
    rows->reserve(stored.size());
    constexpr Index kWidth = kColumnClasses + 1;
    if (errors && errors->size() != std::ssize(stored) * kWidth)
      throw InputError("/errors has the wrong size");
    graph_.has_errors =
        graph_.has_errors && (errors || stored.empty() || step_.at("twins") == false);
    for (Index first = 0; const auto& each : stored) {
      RowSums& row = rows->emplace_back(RowSums{each.by_column, each.scattered, each.totals});
      if (errors) errors->read(first, kWidth, row.errors.data());
      first += kWidth;
    }
    graph_.memory.push_back(rows);
    return *rows;
  }

  void read_values() {
    auto rows = read_rows();
    auto columns = sums_in<double>(tensors_, "/columns", graph_);
    std::vector<std::pair<decltype(rows), decltype(columns)>> sums;
    for (const auto& size : step_.at("sums")) {
      const Index height = 1 + within(size.at(0).get<Index>() - 1, std::ssize(rows), "row");
      const Index width = 1 + within(size.at(1).get<Index>() - 1, std::ssize(columns), "column");
      sums.emplace_back(rows.first(height), columns.first(width));
      rows = rows.subspan(height);
      columns = columns.subspan(width);
    }
    for (const auto& entry : step_.at("values")) {
      const auto& own = sums[within(entry.at("sums"), std::ssize(sums), "summary")];
      const StepValue& value = graph_.values.emplace_back(
          StepValue{rank_,
                    calls_ + within(entry.at("call"), std::ssize(step_["calls"]), "call"),
                    position_in<StepValue::Role>({"input", "output", "grad_output", "grad_input"},
                                                 entry.at("role")),
                    entry.at("slot"),
                    step_of(entry),
                    entry.at("shape"),
                    entry.at("dtype"),
                    claim_node(entry, StepNode::Kind::value, std::ssize(graph_.values)),
                    own.first,
                    own.second,
                    {},
                    entry.value("partial", false),
                    entry.value("placement", Json::object()).value("whole", Shape{})});
      if (element_count(value.shape) != std::ssize(value.rows) * value.width())
        throw InputError("a summary does not fit the shape {}", shape_text(value.shape));
    }
  }

  void read_ends() {
    const auto sums = sums_in<EndSums>(tensors_, "/ends", graph_);
    auto margins = sums_in<double>(tensors_, "/margins", graph_);
    for (Index number = 0; const auto& entry : step_.at("ends")) {
      ShardSummary piece{
          .rank = rank_,
          .kind = position_in<ShardSummary::Kind>(
              {"parameter", "buffer", "gradient", "update", "state"}, entry.at("kind")),
          .start = ends_ + within(entry.at("start"), number + 1, "parameter"),
          .step = step_of(entry),
          .first = entry.at("first"),
          .count = element_count(entry.at("shape")),
          .shape = entry.at("shape"),
          .dtype = entry.at("dtype"),
          .sums = sums[within(number, std::ssize(sums), "summary")],
          .inputs = nodes_in(entry, "inputs"),
          .names = entry.value("names", Strings{}),
          .holds = entry.value("holds", ""),
          .writes = entry.value("writes", Index{0}),
          .broadcast_in = nodes_in(entry, "broadcast_in"),
          .role = position_in<ShardSummary::Role>({"buffer", "average", "carried", "input"},
                                                  entry.value("role", "buffer")),
          .input_squares = entry.value("input_squares", 0.0),
          .seen_by_optimizer = entry.value("seen_by_optimizer", false),
          .absent = entry.value("absent", false),
          .partial = entry.value("partial", std::vector<Index>{}),
          .factor = entry.value("factor", 1.0),
          .clip = entry.value("clip", 1.0),
          .arrived = nodes_in(entry, "arrived"),
          .unclipped = nodes_in(entry, entry.contains("unclipped") ? "unclipped" : "inputs"),
          .stepped_in = entry.value("stepped_in", ""),
          .clipped_in_python = entry.value("clipped_in_python", false)};
      if (entry.contains("lines"))
        piece.lines = read_lines(entry["lines"].get<std::array<Index, 3>>(), number);
      if (const auto found = entry.find("placement"); found != entry.end())
        piece.placement = placement_from(*found, piece.shape);
      if (const auto whole = tensor_named(fmt::format("/end/{}", number++))) {
        piece.whole.resize(whole->size());
        if (whole->size() > 0) whole->read(0, whole->size(), piece.whole.data());
        if (whole->size() != piece.count && whole->size() != 2 * piece.count)
          throw InputError("an end result does not fit the shape {}", shape_text(piece.shape));
      }
      const Shape summed = entry.value("margins", Shape{});
      if (!summed.empty() && summed != piece.shape && piece.shape.size() != 1)
        throw InputError("margins do not fit the shape {}", shape_text(piece.shape));
      piece.stored_margins = {summed, take_margins(summed, margins)};
      graph_.ends.push_back(std::move(piece));
      const ShardSummary& start = graph_.ends[graph_.ends.back().start];
      const ShardSummary& own = graph_.ends.back();
      const bool is_own_start = own.is_start() || own.kind == ShardSummary::Kind::state;
      if (start.names.empty() || (is_own_start ? &start != &own : !start.is_start()))
        throw InputError("an end result belongs to no parameter");
    }
  }

  void read_attentions() {
    for (Index number = 0; const auto& entry : step_.at("attentions")) {
      const auto part = [&](const char* name, int dimensions) {
        const auto tensor = tensor_named(fmt::format("/attention/{}/{}", number, name));
        if (!tensor || tensor->dimensions() != dimensions)
          throw InputError("attention {} lacks its tensor {}", number, name);
        return *tensor;
      };
      const AttentionCall& call = graph_.attentions.emplace_back(AttentionCall{
          calls_ + within(entry.at("call"), std::ssize(step_["calls"]), "call"), step_of(entry),
          values_ + within(entry.at("after"), std::ssize(step_["values"]) + 1, "value"),
          entry.at("sequence"), entry.at("scale"), part("q", 4), part("k", 4), part("v", 4),
          part("visible", 2)});
      const Shape& keys = call.keys.shape();
      if (call.queries.size() == 0 || call.keys.size() == 0 || call.values.size() == 0 ||
          call.visible_runs.cols() != 5 || is_float(call.visible_runs.dtype()) ||
          call.queries.extent(0) != keys[0] || call.queries.extent(1) % keys[1] != 0 ||
          call.queries.cols() != keys[3] ||
          !std::equal(keys.begin(), keys.end() - 1, call.values.shape().begin()))
        throw InputError("the tensors of attention {} do not fit together", number);
      ++number;
    }
  }

  void read_terms() {
    auto margins = sums_in<double>(tensors_, "/terms", graph_);
    for (const auto& entry : step_.at("terms")) {
      const Shape shape = entry.at("shape");
      graph_.terms.push_back(
          {rank_, entry.at("name"), step_of(entry), {shape, take_margins(shape, margins)}});
    }
  }

  void read_logits() {
    const auto values = std::span(graph_.values).subspan(values_);
    for (Index number = 0; StepValue& value : values) {
      const auto tensor = tensor_named(fmt::format("/logits/{}", number++));
      if (!tensor) continue;
      if (tensor->dimensions() != 3 || tensor->cols() != 4 || tensor->size() == 0 ||
          tensor->extent(0) > std::ssize(value.rows))
        throw InputError("a sample of logits does not fit the shape {}", shape_text(value.shape));
      const auto tokens = std::make_shared<std::vector<SampledToken>>(tensor->rows());
      tensor->read(0, tensor->size(), reinterpret_cast<float*>(tokens->data()));
      graph_.memory.push_back(tokens);
      value.logits = *tokens;
      value.logits_per_row = tensor->extent(1);
    }
    for (const auto& [node, is_log, value, row, factor, kept, top, moment] :
         sums_in<std::array<double, 8>>(tensors_, "/distributions", graph_))
      values[within(whole_number(value), std::ssize(values), "value")].distributions.push_back(
          {whole_number(row), node_at(whole_number(node)), is_log != 0, factor, whole_number(kept),
           top, moment});
    for (StepValue& value : values)
      std::ranges::stable_sort(value.distributions, {}, &Distribution::row);
  }

  [[nodiscard]] LineHashes read_lines(const std::array<Index, 3>& shape, Index number) const {
    Integers hashes(tensors_, fmt::format("/lines/{}", number));
    LineHashes lines{1 + within(shape.at(0) - 1, Index{1} << 31, "matrix")};
    for (const std::size_t axis : {0U, 1U}) {
      for (Index left = lines.matrices * within(shape.at(1 + axis), Index{1} << 31, "line");
           left > 0; --left)
        lines.along[axis].push_back(static_cast<std::uint64_t>(hashes.take()));
    }
    return lines;
  }

  void read_dropouts() {
    for (const auto& entry : step_.value("dropouts", Json::array())) {
      graph_.dropouts.push_back({rank_, call_at(entry.at("call")), stack_at(entry.at("stack")),
                                 step_of(entry), entry.at("recomputed"), entry.at("rate"),
                                 entry.value("input", 0.0), entry.value("mask", 0.0)});
    }
  }

  void read_gemms() {
    for (const auto& entry : step_.value("gemms", Json::array())) {
      const auto size = [&](const char* key) {
        return 1 + within(entry.at(key).get<Index>() - 1, Index{1} << 31, "size");
      };
      graph_.gemms.push_back({rank_,
                              call_at(entry.at("call")),
                              entry.at("backward"),
                              {size("m"), size("n"), size("k"), size("batch"),
                               entry.at("transposes"), entry.at("dtype"), entry.at("bias")}});
    }
  }

  void read_form_checks() {
    for (const auto& entry : step_.value("form_checks", Json::array()))
      graph_.form_checks.push_back({rank_, stack_at(entry.at("stack")), call_at(entry.at("call")),
                                    step_of(entry), entry.at("backward"), entry.at("kernel"),
                                    entry.at("result"), entry.at("unit"), entry.at("truncates"),
                                    entry.at("magnitudes"), entry.at("squares"), entry.at("errors"),
                                    entry.at("rounding"), entry.at("excess"), entry.at("scatter"),
                                    entry.at("conditioning")});
  }

  void read_probes(const Json& probes) {
    const Index first = std::ssize(graph_.regions);
    for (const auto& entry : probes.at("regions"))
      graph_.regions.push_back({entry.at("name"), stack_at(entry.at("stack")),
                                call_at(entry.at("call")), entry.at("draws")});
    const auto sketches = sketches_in(tensors_, 2 * probes.at("entries").size());
    for (auto sketch = sketches.begin(); const auto& entry : probes["entries"]) {
      const Index region = entry.at("region");
      graph_.probes.push_back(
          {rank_, entry.at("tick"),
           position_in<TensorProbe::Kind>(
               {"weight", "input", "loss", "output", "gradient", "state"}, entry.at("kind")),
           entry.at("name"), step_of(entry),
           region < 0 ? -1 : first + within(region, std::ssize(probes["regions"]), "region"),
           1 + within(entry.at("count").get<Index>() - 1, Index{1} << 62, "count"),
           entry.at("dtype"), sketch[0], sketch[1]});
      sketch += 2;
    }
  }

  void read_updates() {
    for (const auto& entry : step_.at("updates")) {
      OptimizerStep& update = graph_.optimizer_steps.emplace_back(OptimizerStep{
          step_of(entry), entry.at("rate"), entry.at("gain"), rank_, entry.value("optimizer", "")});
      for (const auto& group : entry.value("groups", Json::array()))
        update.groups.push_back({group.at("settings"), group.at("parameters")});
      update.states = entry.value("states", update.states);
    }
  }

  StepGraph& graph_;
  const Json& step_;
  const TensorMap& tensors_;
  Index rank_;
  Index nodes_;
  Index stacks_;
  Index calls_;
  Index values_;
  Index ends_;
};

LaunchFacts launch_from(const Json& launch) {
  LaunchFacts facts{.skipped = launch.value("skipped", Index{0}),
                    .is_verified = launch.value("verified", false),
                    .is_repeated = launch.value("repeated", false),
                    .is_loaded_only_here = launch.value("loaded_only_here", false),
                    .guessed_layouts = launch.value("guessed_layouts", Strings{}),
                    .unfollowed_weights = launch.value("unfollowed_weights", Strings{}),
                    .has_same_masks = launch.contains("same_masks")};
  for (const auto& entry : launch.value("adjusted", Json::array()))
    facts.adjusted.emplace_back(entry.at("what"), entry.at("detail"));
  for (const auto& frame : launch.value("same_noise", Json::array()))
    facts.same_noise.push_back({frame.at("file"), frame.at("line"), frame.at("function")});
  return facts;
}

}  // namespace

Index within(Index index, Index count, std::string_view what) {
  if (index < 0 || index >= count) throw InputError("there is no {} {}", what, index);
  return index;
}

std::vector<StepNode> read_nodes(const TensorMap& tensors) {
  Integers table(tensors, "/nodes");
  Integers edges(tensors, "/edges");
  std::vector<StepNode> nodes;
  while (table.has_more()) {
    nodes.push_back({.kind = static_cast<StepNode::Kind>(within(table.take(), 4, "kind of node")),
                     .name = table.take(),
                     .stack = table.take(),
                     .call = table.take(),
                     .phase = static_cast<StepNode::Phase>(within(table.take(), 4, "phase")),
                     .step = within(table.take(), kMostSteps, "step"),
                     .inputs = table.take_list(edges)});
  }
  StepGraph scratch;
  Integers shapes(tensors, "/shapes");
  for (const auto& row : sums_in<std::array<double, 4>>(tensors, "/sums", scratch)) {
    StepNode& node = nodes[within(shapes.take(), std::ssize(nodes), "node")];
    const bool is_float = shapes.take() != 0;
    node.sums = {shapes.take_list(shapes), is_float, row[0], row[1], {row[2], row[3]}};
    if (element_count(node.sums->shape) == 0) throw InputError("an empty tensor has sums");
  }
  return nodes;
}

void add_rank(StepGraph& graph, const Json& manifest, std::vector<StepNode> nodes,
              const TensorMap& tensors) {
  const Json& step = manifest.at("step");
  RankReader(graph, step, tensors).read(std::move(nodes), manifest.at("global_rank"));
  graph.has_twins = graph.has_twins && step.at("twins").get<bool>();
  graph.idle.merge(step.value("idle", std::set<std::string>{}));
  graph.is_whole_model = manifest.value("only", Strings{}).empty();
  graph.has_states = step.contains("idle");
  graph.is_open_ended = step.value("open_ended", false);
  if (graph.global_ranks.empty()) {
    graph.seed = step.value("seed", "");
    graph.launch = launch_from(manifest.value("launch", Json::object()));
  }
  graph.outside.merge(manifest.value("outside", std::set<std::string>{}));
  graph.global_ranks.push_back(manifest.at("global_rank"));
}

}  // namespace shardiff
