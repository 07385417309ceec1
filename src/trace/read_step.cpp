// Reads one rank's summaries, and checks that every number in them points at something.
#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/trace/step.hpp"

namespace shardiff {
namespace {

constexpr Index kMostSteps = 1'000'000;

template <class Enum>
Enum position_in(std::initializer_list<std::string_view> words, const std::string& word) {
  const auto* found = std::ranges::find(words, word);
  if (found == words.end()) throw InputError("'{}' is unknown here", word);
  return static_cast<Enum>(found - words.begin());
}

Index within(Index index, Index count, std::string_view what) {
  if (index < 0 || index >= count) throw InputError("there is no {} {}", what, index);
  return index;
}

// A tensor of fp64 numbers, as the structs that they are.
template <class Sums>
std::span<const Sums> sums_in(const TensorMap& tensors, const std::string& name, Steps& steps) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return {};
  const Tensor& tensor = found->second;
  if (tensor.dtype() != DType::fp64 || tensor.byte_count() % sizeof(Sums) != 0)
    throw InputError("{} has the wrong dtype or size", name);
  const auto sums = std::make_shared<std::vector<Sums>>(tensor.byte_count() / sizeof(Sums));
  if (!sums->empty()) tensor.copy(0, tensor.size(), reinterpret_cast<std::byte*>(sums->data()));
  steps.memory.push_back(sums);
  return *sums;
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

// A rank numbers its own records from 0. These are where they begin among those of all ranks.
class RankReader {
 public:
  RankReader(Steps& steps, const Json& step, const TensorMap& tensors)
      : steps_(steps),
        step_(step),
        tensors_(tensors),
        rank_(steps.rank_count()),
        calls_(std::ssize(steps.calls)),
        values_(std::ssize(steps.values)),
        events_(std::ssize(steps.events)),
        ends_(std::ssize(steps.ends)) {}

  void read() {
    read_events();
    read_calls();
    read_values();
    read_ends();
    for (const auto& entry : step_.at("unread"))
      steps_.unread.push_back({rank_, entry.at("name"), step_of(entry), entry.at("why")});
    read_attentions();
    read_terms();
    read_updates();
    for (const auto& entry : entries("losses"))
      steps_.losses.push_back(
          {step_of(entry), entry.at("real"), entry.at("twin"), entry.at("dtype")});
    for (const auto& entry : entries("axes"))
      steps_.axes[entry.at("ranks")].insert(entry.at("name").get<std::string>());
    for (const auto& group : step_.at("groups"))
      steps_.groups.insert(group.get<std::vector<Index>>());
  }

 private:
  static Index step_of(const Json& entry) { return within(entry.at("step"), kMostSteps, "step"); }

  // A list that older captures lack.
  [[nodiscard]] Json entries(const char* key) const { return step_.value(key, Json::array()); }

  [[nodiscard]] std::optional<Tensor> tensor_named(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] Ancestry ancestry_of(const Json& entry) const {
    Ancestry from;
    for (const char* key : {"sources", "events"}) {
      for (const Index source : entry.value(key, std::vector<Index>{})) {
        if (source < 0) {
          from.events.push_back(events_ + within(~source, std::ssize(step_["events"]), "event"));
        } else {
          from.values.push_back(values_ + within(source, std::ssize(step_["values"]), "value"));
        }
      }
    }
    return from;
  }

  void read_events() {
    for (const auto& entry : step_.at("events")) {
      const Json& module = entry.at("module");
      steps_.events.push_back(
          {rank_,
           position_in<StepEvent::Kind>(
               {"lost", "imported", "exported", "constant", "random", "choice", "near-tie", "kink",
                "flipped", "fused-attention", "cast", "collective"},
               entry.at("kind")),
           entry.at("what"),
           module.is_null() ? std::nullopt : std::optional(module.get<std::string>()),
           step_of(entry), entry.at("backward"), entry.at("dtype"), entry.at("count"),
           entry.value("value", 0.0)});
    }
  }

  void read_calls() {
    for (Index number = 0; const auto& entry : step_.at("calls")) {
      const Index parent = entry.at("parent");
      steps_.calls.push_back({rank_, entry.at("module"),
                              parent < 0 ? -1 : calls_ + within(parent, number, "call"),
                              entry.value("head_dim", Index{0}), entry.value("recomputed", false),
                              tensor_named(fmt::format("/{}/tokens", number)),
                              tensor_named(fmt::format("/{}/mask", number)),
                              tensor_named(fmt::format("/{}/indices", number)),
                              entry.value("settings", NamedNumbers{})});
      ++number;
    }
  }

  [[nodiscard]] std::span<const RowSums> read_rows() {
    Steps scratch;
    const auto stored = sums_in<StoredRow>(tensors_, "/rows", scratch);
    const auto errors = tensor_named("/errors");
    const auto rows = std::make_shared<std::vector<RowSums>>();
    rows->reserve(stored.size());
    constexpr Index kWidth = kColumnClasses + 1;
    if (errors && errors->size() != std::ssize(stored) * kWidth)
      throw InputError("/errors has the wrong size");
    steps_.has_errors =
        steps_.has_errors && (errors || stored.empty() || step_.at("twins") == false);
    for (Index first = 0; const auto& each : stored) {
      RowSums& row = rows->emplace_back(RowSums{each.by_column, each.scattered, each.totals});
      if (errors) errors->read(first, kWidth, row.errors.data());
      first += kWidth;
    }
    steps_.memory.push_back(rows);
    return *rows;
  }

  void read_values() {
    auto rows = read_rows();
    auto columns = sums_in<double>(tensors_, "/columns", steps_);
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
      const StepValue& value = steps_.values.emplace_back(
          StepValue{rank_, calls_ + within(entry.at("call"), std::ssize(step_["calls"]), "call"),
                    position_in<StepValue::Role>({"input", "output", "grad_output", "grad_input"},
                                                 entry.at("role")),
                    entry.at("slot"), step_of(entry), entry.at("shape"), entry.at("dtype"),
                    ancestry_of(entry), own.first, own.second});
      if (element_count(value.shape) != std::ssize(value.rows) * value.width())
        throw InputError("a summary does not fit the shape {}", shape_text(value.shape));
    }
  }

  void read_ends() {
    const auto sums = sums_in<EndSums>(tensors_, "/ends", steps_);
    auto margins = sums_in<double>(tensors_, "/margins", steps_);
    for (Index number = 0; const auto& entry : step_.at("ends")) {
      EndPiece piece{.rank = rank_,
                     .kind = position_in<EndPiece::Kind>(
                         {"parameter", "buffer", "gradient", "update"}, entry.at("kind")),
                     .start = ends_ + within(entry.at("start"), number + 1, "parameter"),
                     .step = step_of(entry),
                     .first = entry.at("first"),
                     .count = element_count(entry.at("shape")),
                     .shape = entry.at("shape"),
                     .dtype = entry.at("dtype"),
                     .sums = sums[within(number, std::ssize(sums), "summary")],
                     .names = entry.value("names", Strings{}),
                     .holds = entry.value("holds", ""),
                     .offered = entry.value("offered", false),
                     .absent = entry.value("absent", false),
                     .partial = entry.value("partial", std::vector<Index>{}),
                     .factor = entry.value("factor", 1.0),
                     .clip = entry.value("clip", 1.0),
                     .from = ancestry_of(entry)};
      if (const auto whole = tensor_named(fmt::format("/end/{}", number++))) {
        piece.whole.resize(whole->size());
        if (whole->size() > 0) whole->read(0, whole->size(), piece.whole.data());
        if (whole->size() != piece.count && whole->size() != 2 * piece.count)
          throw InputError("an end result does not fit the shape {}", shape_text(piece.shape));
      }
      if (entry.value("margins", false)) piece.margin_sums = take_margins(piece.shape, margins);
      steps_.ends.push_back(std::move(piece));
      const EndPiece& start = steps_.ends[steps_.ends.back().start];
      if (!start.is_start() || start.names.empty() ||
          (steps_.ends.back().is_start() && &start != &steps_.ends.back()))
        throw InputError("an end result belongs to no parameter");
    }
  }

  void read_attentions() {
    for (Index number = 0; const auto& entry : entries("attentions")) {
      const auto part = [&](const char* name, int dimensions) {
        const auto tensor = tensor_named(fmt::format("/attention/{}/{}", number, name));
        if (!tensor || tensor->dimensions() != dimensions)
          throw InputError("attention {} lacks its tensor {}", number, name);
        return *tensor;
      };
      const AttentionCall& call = steps_.attentions.emplace_back(AttentionCall{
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
    auto margins = sums_in<double>(tensors_, "/terms", steps_);
    for (const auto& entry : entries("terms")) {
      const Shape shape = entry.at("shape");
      steps_.terms.push_back(
          {rank_, entry.at("name"), step_of(entry), {shape, take_margins(shape, margins)}});
    }
  }

  void read_updates() {
    for (const auto& entry : step_.at("updates")) {
      OptimizerStep& update = steps_.optimizer_steps.emplace_back(OptimizerStep{
          step_of(entry), entry.at("rate"), entry.at("gain"), rank_, entry.value("optimizer", "")});
      for (const auto& group : entry.value("groups", Json::array()))
        update.groups.push_back({group.at("settings"), group.at("parameters")});
      update.states = entry.value("states", update.states);
    }
  }

  Steps& steps_;
  const Json& step_;
  const TensorMap& tensors_;
  Index rank_;
  Index calls_;
  Index values_;
  Index events_;
  Index ends_;
};

}  // namespace

void add_rank(Steps& steps, const Json& manifest, const TensorMap& tensors) {
  const Json& step = manifest.at("step");
  RankReader(steps, step, tensors).read();
  steps.has_twins = steps.has_twins && step.at("twins").get<bool>();
  steps.compact = steps.compact || step.at("compact").get<bool>();
  steps.outside.merge(manifest.value("outside", std::set<std::string>{}));
  steps.global_ranks.push_back(manifest.at("global_rank"));
}

}  // namespace shardiff
