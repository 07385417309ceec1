#include <algorithm>
#include <array>

#include "pickle.hpp"
#include "shardiff/config/json.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

using Node = PickleNode;

constexpr std::array<std::pair<std::string_view, DType>, 10> kStorageTypes{{
    {"torch.DoubleStorage", DType::fp64},
    {"torch.FloatStorage", DType::fp32},
    {"torch.HalfStorage", DType::fp16},
    {"torch.BFloat16Storage", DType::bf16},
    {"torch.LongStorage", DType::int64},
    {"torch.IntStorage", DType::int32},
    {"torch.ShortStorage", DType::int16},
    {"torch.CharStorage", DType::int8},
    {"torch.ByteStorage", DType::uint8},
    {"torch.BoolStorage", DType::boolean},
}};

const Node& item_of(const Node* list, std::size_t position) {
  if (list == nullptr || position >= list->items.size())
    throw InputError("its record is incomplete");
  return *list->items[position];
}

Index integer_of(const Node& node) {
  if (node.kind != Node::Kind::integer)
    throw InputError("a size, stride or offset is not an integer");
  return node.integer;
}

Shape integers_of(const Node& list) {
  Shape values;
  for (const Node* item : list.items) values.push_back(integer_of(*item));
  return values;
}

DType torch_dtype(const std::string& name) {
  for (const auto& [known, dtype] : kStorageTypes) {
    if (known == name) return dtype;
  }
  try {
    return parse_dtype(name);
  } catch (const InputError&) {
    throw UnsupportedTensor("its dtype, {}, is not supported", name);
  }
}

// Finds the tensors in nested dicts and lists, and names them by their paths.
class TensorFinder {
 public:
  TensorFinder(const Archive& archive, std::string folder, const Pickle& pickle)
      : archive_(archive),
        folder_(std::move(folder)),
        visits_left_(16 * (std::ssize(pickle.nodes) + 4096)) {
    const auto order = archive.find(folder_ + "byteorder");
    big_endian_ = order != archive.end() && order->second.text() == "big";
    visit(*pickle.root, "");
  }
  TensorFile result() && { return std::move(file_); }

 private:
  void visit(const Node& node, const std::string& name) {
    constexpr std::size_t kLongestName = 4096;
    if (std::ranges::count(path_, &node) > 0) return;  // a container that holds itself
    if (std::ssize(path_) > kMaxNesting)
      throw InputError("it is nested deeper than {} levels", kMaxNesting);
    // Containers that share children can spell out exponentially many paths.
    if (--visits_left_ < 0 || name.size() > kLongestName)
      throw InputError("its containers repeat without bound");
    path_.push_back(&node);
    if (node.kind == Node::Kind::call) {
      visit_call(node, name);
    } else {
      visit_items(node, name);
    }
    path_.pop_back();
  }

  void visit_items(const Node& node, const std::string& name) {
    const std::string prefix = name.empty() ? "" : name + '.';
    for (std::size_t i = 0; i < node.items.size(); i += node.keyed ? 2 : 1) {
      const std::string key = node.keyed ? key_text(*node.items[i], i / 2) : std::to_string(i);
      visit(*node.items[node.keyed ? i + 1 : i], prefix + key);
    }
  }

  static std::string key_text(const Node& key, std::size_t position) {
    const auto scalar = [](const Node& node) {
      return node.kind == Node::Kind::integer ? std::to_string(node.integer) : node.text;
    };
    Strings parts{scalar(key)};
    if (key.kind == Node::Kind::sequence) {
      parts.clear();
      for (const Node* item : key.items) parts.push_back(scalar(*item));
    }
    const std::string text = joined(parts, ",");
    return text.empty() ? std::to_string(position) : text;
  }

  void visit_call(const Node& call, const std::string& name) {
    const std::string& function = call.callee->text;
    const std::string shown = name.empty() ? kBareTensor : name;
    if (function.starts_with("torch._utils._rebuild_parameter")) {
      visit(item_of(call.arguments, 0), name);
    } else if (function == "torch._tensor._rebuild_from_type_v2") {  // a tensor with attributes
      add_tensor(item_of(call.arguments, 0).text, &item_of(call.arguments, 2), shown);
    } else if (function.starts_with("torch.") && function.find("._rebuild_") != std::string::npos) {
      add_tensor(function, call.arguments, shown);
    } else if (function.starts_with("collections.") || !call.items.empty()) {
      visit_items(call, name);
    } else if (function != "torch.Size" && function != "torch.device") {
      file_.warnings.push_back(fmt::format("skipped '{}', a {} object",
                                           name.empty() ? "the top level" : name, function));
    }
  }

  void add_tensor(const std::string& function, const Node* arguments, const std::string& name) {
    try {
      if (file_.tensors.contains(name))
        throw InputError("two tensors have this name once nested keys are joined");
      const Tensor tensor = rebuild(function, arguments, name);
      file_.tensors[name] = big_endian_ ? byte_swapped(tensor) : tensor;
    } catch (const UnsupportedTensor& reason) {
      file_.unsupported[name] = reason.what();
    } catch (const InputError& error) {
      throw InputError("tensor '{}': {}", name, error.what());
    }
  }

  // The arguments are storage, offset, size, stride, requires_grad, hooks, and in v3 the dtype.
  Tensor rebuild(const std::string& function, const Node* arguments, const std::string& name) {
    const bool untyped = function == "torch._utils._rebuild_tensor_v3";
    if (!untyped && function != "torch._utils._rebuild_tensor_v2") {
      throw UnsupportedTensor(
          "{} is not a plain dense tensor. Save its to_local(), to_dense() or dequantize()",
          function);
    }
    const Node* id = item_of(arguments, 0).arguments;  // "storage", type, key, device, size
    const DType dtype = torch_dtype(untyped ? item_of(arguments, 6).text : item_of(id, 1).text);
    const std::string& key = item_of(id, 2).text;
    const auto member = archive_.find(folder_ + "data/" + key);
    if (member == archive_.end()) throw InputError("its storage is missing from the archive");
    const Tensor storage =
        member->second.as_tensor(dtype, {member->second.size / bytes_of(dtype)}, "its storage");
    const Index offset = integer_of(item_of(arguments, 1));
    const Shape shape = integers_of(item_of(arguments, 2));
    constexpr Index kLargestExpansion = Index{1} << 32;
    if (element_count(shape) > std::max(storage.size(), kLargestExpansion)) {
      throw InputError("it expands {} stored elements to {}; the limit is 2^32", storage.size(),
                       shape_text(shape));
    }
    if (const std::size_t flags = untyped ? 7 : 6;
        arguments->items.size() > flags && !arguments->items[flags]->items.empty()) {
      throw UnsupportedTensor("it is a lazily negated view. Save its resolve_neg()");
    }
    file_.storage[name] = fmt::format("{}+{}", key, offset);
    return strided(storage, shape, integers_of(item_of(arguments, 3)), offset);
  }

  const Archive& archive_;
  std::string folder_;
  Index visits_left_;
  bool big_endian_ = false;
  std::vector<const Node*> path_;
  TensorFile file_;
};

}  // namespace

TensorFile parse_torch(const Archive& archive, const std::string& folder) {
  return TensorFinder(archive, folder, parse_pickle(archive.at(folder + "data.pkl"))).result();
}

}  // namespace shardiff
