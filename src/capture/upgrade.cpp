// Format 2 has no operators. Each value lists the values and the events that it came from.
#include "read_graph.hpp"

namespace shardiff {

std::vector<StepNode> upgrade_format_2(Json& step) {
  using Kind = StepNode::Kind;
  const Index events = std::ssize(step.at("events"));
  const auto nodes_of = [&](const Json& entry, const char* key) {
    auto sources = entry.value(key, std::vector<Index>{});
    for (Index& source : sources)
      source = source < 0 ? within(~source, events, "event")
                          : events + within(source, std::ssize(step.at("values")), "value");
    return sources;
  };
  step["operators"] = Strings{""};
  step["stacks"] = Json::array({Json::array()});
  for (const char* key : {"frames", "collectives", "attentions", "terms", "losses", "axes"})
    step.emplace(key, Json::array());

  std::vector<StepNode> nodes;
  Json kept = Json::array();
  for (Json& event : step["events"]) {
    const bool is_collective = event.at("kind") == "collective";
    event["node"] = nodes.size();
    nodes.push_back({.kind = is_collective ? Kind::collective : Kind::event});
    if (!is_collective) kept.push_back(event);
  }
  step["events"] = std::move(kept);
  for (Json& value : step.at("values")) {
    value["node"] = nodes.size();
    nodes.push_back({.kind = Kind::value, .inputs = nodes_of(value, "sources")});
  }
  for (Json& call : step.at("calls")) call.update({{"class", ""}, {"stack", 0}});
  for (Json& end : step.at("ends")) {
    end["arrived"] = nodes_of(end, "sources");
    end["inputs"] = nodes_of(end, "events");
    end["seen_by_optimizer"] = end.value("offered", false);
    end["margins"] = end.value("margins", false) ? end.at("shape") : Json::array();
  }
  return nodes;
}

}  // namespace shardiff
