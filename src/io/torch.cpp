// Finds the tensors in whatever was pickled, and names them by their paths.
#include <algorithm>
#include <array>
#include <set>
#include <unordered_set>

#include "shardiff/config/json.hpp"
#include "torch_tensor.hpp"

namespace shardiff {
namespace {

using Node = PickleNode;

constexpr std::size_t kMostNumbers = 100'000;
constexpr int kMostObjectVisits = 4;

std::string under(const std::string& name, const std::string& key) {
  return name.empty() ? key : name + '.' + key;
}

std::string key_text(const Node& key, std::size_t position) {
  const auto scalar = [](const Node& node) {
    return node.kind == Node::Kind::integer ? std::to_string(node.integer) : node.text;
  };
  Strings parts{scalar(key)};
  if (key.kind == Node::Kind::sequence) {
    parts.clear();
    for (std::size_t i = 0; i < std::min<std::size_t>(key.items.size(), 64); ++i)
      parts.push_back(scalar(*key.items[i]));
  }
  const std::string text = joined(parts, ",");
  return text.empty() ? std::to_string(position) : text;
}

class TensorFinder {
 public:
  TensorFinder(const Pickle& pickle, const Storages& storages, int depth)
      : storages_(storages), depth_(depth), visits_left_(16 * (std::ssize(pickle.nodes) + 4096)) {
    visit(*pickle.root, "");
    for (const auto& [key, bytes] : storages.by_key) {
      if (!used_keys_.contains(key) && bytes.size > 0)
        file_.unreached["storage " + key] =
            fmt::format("no tensor was found for these {}", counted(bytes.size, "byte"));
    }
    for (const Node& node : pickle.nodes) {
      const bool has_data = (is_numpy_array(node) && !node.function().ends_with("scalar")) ||
                            node.function() == "torch.storage._load_from_bytes";
      if (has_data && !accounted_.contains(&node))
        file_.unreached[std::string(node.function())] =
            "it lies too deep among objects, or outside them all";
    }
  }
  TensorFile result() && { return std::move(file_); }

 private:
  static std::string shown(const std::string& name) { return name.empty() ? kBareTensor : name; }

  void visit(const Node& node, const std::string& name) {
    constexpr std::size_t kLongestName = 4096;
    if (std::ranges::count(path_, &node) > 0) return;  // a container that holds itself
    if (is_repeat(node)) return;
    if (std::ssize(path_) > kMaxNesting)
      throw InputError("it is nested deeper than {} levels", kMaxNesting);
    // Containers that share children can spell out exponentially many paths.
    if (--visits_left_ < 0 || name.size() > kLongestName)
      throw InputError("its containers repeat without bound");
    path_.push_back(&node);
    if (node.kind == Node::Kind::integer) add_number(name, std::to_string(node.integer));
    if (node.kind == Node::Kind::real) add_number(name, node.text);
    if (node.kind == Node::Kind::text) visit_bytes(node.bytes, name);
    if (node.kind == Node::Kind::persistent) visit_persistent(node, name);
    if (node.kind == Node::Kind::call) {
      visit_call(node, name);
    } else {
      visit_items(node, name);
    }
    path_.pop_back();
  }

  // An object may pickle one tensor as an item, an attribute and an argument. The first counts.
  [[nodiscard]] bool is_repeat(const Node& node) const {
    const auto found = found_at_.find(&node);
    return found != found_at_.end() && std::ranges::any_of(earlier_parts_, [&](const auto& span) {
             return found->second >= span.first && found->second < span.second;
           });
  }

  void visit_persistent(const Node& node, const std::string& name) {
    if (node.is_persistent("storage")) {
      add_tensor(node, name, [&] { return storage_tensor(node, storages_); });
    } else if (!node.is_persistent("module")) {  // the old format's copy of a class's source
      file_.unreached[shown(name)] = "the pickle only refers to it";
    }
  }

  void add_number(const std::string& name, std::string text) {
    if (file_.numbers.size() < kMostNumbers) file_.numbers[shown(name)] = std::move(text);
  }

  void visit_items(const Node& node, const std::string& name, bool are_attributes = false) {
    for (std::size_t i = 0; i < node.items.size(); i += node.keyed ? 2 : 1) {
      const std::string key = node.keyed ? key_text(*node.items[i], i / 2) : std::to_string(i);
      // An optimizer's state has tensors for keys.
      if (node.keyed && node.items[i]->kind == Node::Kind::call)
        visit(*node.items[i], under(name, key + ".key"));
      if (are_attributes && key == "_metadata") continue;  // a state_dict's versions
      // A whole module's tensors get the names that its state_dict() has.
      const bool is_registry =
          are_attributes && (key == "_parameters" || key == "_buffers" || key == "_modules");
      visit(*node.items[node.keyed ? i + 1 : i], is_registry ? name : under(name, key));
    }
  }

  void visit_state(const Node& state, const std::string& name) {
    const bool has_slots =
        !state.keyed && state.items.size() == 2 && state.items[1]->kind == Node::Kind::dict;
    if (has_slots) {
      for (const Node* part : state.items) visit_items(*part, name, true);
    } else if (state.kind == Node::Kind::dict) {
      visit_items(state, name, true);
    } else {
      visit(state, name);
    }
  }

  void visit_object(const Node& call, const std::string& name) {
    // Objects refer to each other in all directions. Whatever these limits cut off is listed.
    const bool is_container = call.function().starts_with("collections.") || !call.items.empty();
    if (!is_container &&
        (++object_visits_[&call] > kMostObjectVisits || std::ssize(path_) > kMaxNesting - 16))
      return;
    const Index first = found_count_;
    const std::size_t numbers = file_.numbers.size();
    visit_items(call, name);
    earlier_parts_.emplace_back(first, found_count_);
    if (call.state != nullptr) visit_state(*call.state, name);
    earlier_parts_.back().second = found_count_;
    // The results of topk and the like have their fields in one tuple.
    const bool is_wrapped = call.function().starts_with("torch.return_types.");
    visit(is_wrapped ? call.argument(0) : *call.arguments, name);
    earlier_parts_.pop_back();
    const bool is_plain =
        is_container || call.function().starts_with("torch.") || call.function().ends_with(".set");
    if (found_count_ == first && file_.numbers.size() == numbers && !is_plain &&
        std::ssize(path_) <= 2)
      file_.warnings.push_back(fmt::format("skipped '{}', a {} object",
                                           name.empty() ? "the top level" : name, call.function()));
  }

  void visit_call(const Node& call, const std::string& name) {
    const std::string_view function = call.function();
    if (function.starts_with("torch._utils._rebuild_parameter")) {
      note_found(call);
      visit(call.argument(0), name);
      if (function.ends_with("with_state")) visit_state(call.argument(3), name);
    } else if (function == "torch._tensor._rebuild_from_type_v2") {
      visit_subclass(call, name);
    } else if (function.starts_with("torch.") && function.find("._rebuild_") != std::string::npos) {
      add_rebuilt(call, function, *call.arguments, name);
    } else if (function == "torch.storage._load_from_bytes") {
      add_tensor(call, name, [&] { return storage_tensor(call, storages_); });
    } else if (is_numpy_array(call)) {
      visit_numpy(call, name);
    } else if (const auto bytes = bytes_in(call)) {
      visit_bytes(*bytes, name);
    } else if (function != "torch.device") {
      visit_object(call, name);
    }
  }

  // The arguments are the function that makes the tensor, its class, that one's arguments, and
  // its attributes.
  void visit_subclass(const Node& call, const std::string& name) {
    if (!call.argument(1).text.ends_with(".DTensor")) {
      add_rebuilt(call, call.argument(0).text, call.argument(2), name);
      if (file_.tensors.contains(shown(name))) visit_state(call.argument(3), name);
      return;
    }
    Node attributes;
    attributes.state = call.arguments->items.size() > 3 ? call.arguments->items[3] : nullptr;
    guarded(call, name, [&] {
      const Node* local = &attributes.at("_local_tensor");
      if (local->function().starts_with("torch._utils._rebuild_parameter"))
        local = &local->argument(0);
      if (local->arguments == nullptr) throw InputError("its record is incomplete");
      file_.parts[shown(name)] =
          place_dtensor(rebuild_tensor(local->function(), *local->arguments, storages_),
                        call.argument(2).item(2).as_shape(), attributes.at("_spec"));
    });
  }

  void visit_numpy(const Node& call, const std::string& name) {
    std::optional<Tensor> array;
    bool is_read = false;
    guarded(call, name, [&] {
      array = rebuild_numpy(call, file_.warnings);
      is_read = true;
    });
    if (array && call.function().ends_with("scalar")) {
      add_number(name, fmt::format("{}", array->at(0)));
    } else if (array) {
      add_tensor(call, name, [&] { return *array; });
    } else if (is_read && call.state != nullptr) {
      // np.save of a dict makes an array of one object, with no dimensions.
      const Node& objects = call.state->item(4);
      visit(call.state->item(1).items.empty() && objects.items.size() == 1 ? objects.item(0)
                                                                           : objects,
            name);
    }
  }

  // Such as a BytesIO that torch.save wrote to.
  void visit_bytes(const Bytes& bytes, const std::string& name) {
    const std::string_view start = bytes.text();
    const bool is_pickle = start.size() > 2 && start[0] == '\x80' && start[1] >= 2 &&
                           start[1] <= 5 && start.ends_with('.');
    if (!is_pickle && !start.starts_with("PK\x03\x04") && !start.starts_with("\x93NUMPY") &&
        !is_legacy_file(bytes))
      return;
    ++found_count_;
    visits_left_ -= 1024;
    try {
      file_.add(parse_tensor_file(bytes, depth_ + 1), name);
    } catch (const InputError& error) {
      file_.unreached[shown(name)] =
          fmt::format("it is a file inside the file, and {}", error.what());
    }
  }

  void add_rebuilt(const Node& call, std::string_view function, const Node& arguments,
                   const std::string& name) {
    add_tensor(call, name, [&] {
      Tensor tensor = rebuild_tensor(function, arguments, storages_);
      if (arguments.item(0).kind == Node::Kind::persistent)
        file_.storage[shown(name)] =
            fmt::format("{}+{}", arguments.item(0).argument(2).text, arguments.item(1).integer);
      return tensor;
    });
  }

  void add_tensor(const Node& node, const std::string& name, const std::function<Tensor()>& make) {
    guarded(node, name, [&] {
      if (!file_.tensors.emplace(shown(name), make()).second)
        throw InputError("two tensors have this name once nested keys are joined");
    });
  }

  // Runs what reads one tensor, and accounts for the storages under it whether it could or not.
  void guarded(const Node& node, const std::string& name, const std::function<void()>& read) {
    note_found(node);
    try {
      read();
    } catch (const UnsupportedTensor& reason) {
      file_.unsupported[shown(name)] = reason.what();
    } catch (const InputError& error) {
      throw InputError("tensor '{}': {}", shown(name), error.what());
    }
    for (std::vector<const Node*> pending{&node}; !pending.empty();) {
      const Node* next = pending.back();
      pending.pop_back();
      if (next == nullptr || !accounted_.insert(next).second) continue;
      if (next->kind == Node::Kind::persistent && next->arguments->items.size() > 2)
        used_keys_.insert(next->argument(2).text);
      pending.insert(pending.end(), next->items.begin(), next->items.end());
      pending.insert(pending.end(), {next->arguments, next->state});
    }
  }

  void note_found(const Node& node) { found_at_[&node] = found_count_++; }

  const Storages& storages_;
  int depth_;
  Index visits_left_;
  std::vector<const Node*> path_;
  Index found_count_ = 0;
  std::map<const Node*, Index> found_at_;
  std::map<const Node*, int> object_visits_;
  std::vector<std::pair<Index, Index>> earlier_parts_;  // spans of found_count_
  std::unordered_set<const Node*> accounted_;
  std::set<std::string> used_keys_;
  TensorFile file_;
};

}  // namespace

std::optional<std::string> torch_folder(const Archive& archive) {
  for (const auto& [name, member] : archive) {
    std::string folder = name.substr(0, name.find('/') + 1);
    if (name == folder + "data.pkl") return folder;
  }
  return std::nullopt;
}

TensorFile parse_torch(const Archive& archive, const std::string& folder, int depth) {
  constexpr std::array<std::string_view, 7> kRecords{"data.pkl",
                                                     "byteorder",
                                                     "version",
                                                     ".format_version",
                                                     ".storage_alignment",
                                                     ".data/version",
                                                     ".data/serialization_id"};
  Storages storages;
  Strings unknown;
  for (const auto& [path, bytes] : archive) {
    const std::string name = path.starts_with(folder) ? path.substr(folder.size()) : "/" + path;
    if (name == "byteorder") storages.big_endian = bytes.text() == "big";
    if (name.starts_with("data/")) {
      storages.by_key[name.substr(name.find('/') + 1)] = bytes;
    } else if (std::ranges::count(kRecords, name) == 0) {
      unknown.push_back(name);
    }
  }
  Bytes rest = archive.at(folder + "data.pkl");
  TensorFile file = TensorFinder(parse_pickle(rest), storages, depth).result();
  if (rest.size > 0) throw InputError("{} follow its pickle", counted(rest.size, "byte"));
  for (const auto& name : unknown)
    file.unreached[name] =
        "torch.save writes no such member. Of TorchScript, save the state_dict()";
  return file;
}

TensorFile parse_pickled(Bytes& rest, int depth) {
  if (!is_legacy_file(rest)) return TensorFinder(parse_pickle(rest), {}, depth).result();
  const LegacyFile file = parse_legacy_file(rest);
  return TensorFinder(file.pickle, file.storages, depth).result();
}

}  // namespace shardiff
