#include "torch_tensor.hpp"

#include <algorithm>
#include <array>

#include "numpy.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

constexpr std::array<std::pair<std::string_view, DType>, 14> kStorageTypes{{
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
    {"torch.storage.UntypedStorage", DType::uint8},
    {"torch.float8_e4m3fnuz", DType::e4m3fnuz},
    {"torch.float8_e5m2fnuz", DType::e5m2fnuz},
    {"torch.float8_e8m0fnu", DType::e8m0},
}};

// Protocol 2 has no bytes, so Python writes each as one character of a UTF-8 string.
std::string latin1_of(std::string_view text) {
  std::string bytes;
  bytes.reserve(text.size());
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    const bool is_pair = lead >= 0x80 && i + 1 < text.size();
    bytes += is_pair
                 ? static_cast<char>((lead << 6U) | (static_cast<unsigned char>(text[++i]) & 0x3fU))
                 : text[i];
  }
  return bytes;
}

std::string descr_of(const PickleNode& dtype) {
  const std::string& code = dtype.argument(0).text;
  const std::string order = dtype.state == nullptr ? "|" : dtype.state->item(1).text;
  // ml_dtypes' types are pickled as classes.
  return code == "ml_dtypes.bfloat16" ? "<V2" : order + code;
}

}  // namespace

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

std::optional<Bytes> bytes_in(const PickleNode& node) {
  if (node.kind == PickleNode::Kind::text) return node.bytes;
  if (node.function() == "_codecs.encode")
    return bytes_holding(latin1_of(node.argument(0).bytes.text()));
  const bool is_empty =
      node.function().ends_with("__.bytes") || node.function() == "builtins.bytes";
  return is_empty ? std::optional(Bytes{}) : std::nullopt;
}

Tensor storage_tensor(const PickleNode& storage, const Storages& storages,
                      std::optional<DType> dtype) {
  if (storage.function() == "torch.storage._load_from_bytes") {
    Bytes inner = bytes_in(storage.argument(0)).value_or(Bytes{});
    const LegacyFile file = parse_legacy_file(inner);
    if (file.pickle.root->kind != PickleNode::Kind::persistent)
      throw InputError("its storage is damaged");
    return storage_tensor(*file.pickle.root, file.storages, dtype);
  }
  // Its id is "storage", the type, the key, the device and the size.
  if (!dtype) dtype = torch_dtype(storage.argument(1).text);
  const auto found = storages.by_key.find(storage.argument(2).text);
  if (found == storages.by_key.end()) throw InputError("its storage is missing from the archive");
  const Tensor all =
      found->second.as_tensor(*dtype, {found->second.size / bytes_of(*dtype)}, "its storage");
  return storages.big_endian ? byte_swapped(all) : all;
}

// The arguments are storage, offset, size, stride, requires_grad, hooks, and in v3 the dtype.
Tensor rebuild_tensor(std::string_view function, const PickleNode& arguments,
                      const Storages& storages) {
  const bool untyped = function == "torch._utils._rebuild_tensor_v3";
  if (!untyped && function != "torch._utils._rebuild_tensor_v2" &&
      function != "torch._utils._rebuild_tensor") {
    throw UnsupportedTensor(
        "{} is not a plain dense tensor. Save its to_local(), to_dense() or dequantize()",
        function);
  }
  const Tensor storage =
      storage_tensor(arguments.item(0), storages,
                     untyped ? std::optional(torch_dtype(arguments.item(6).text)) : std::nullopt);
  const Shape shape = arguments.item(2).as_shape();
  constexpr Index kLargestExpansion = Index{1} << 32;
  if (element_count(shape) > std::max(storage.size(), kLargestExpansion)) {
    throw InputError("it expands {} stored elements to {}; the limit is 2^32", storage.size(),
                     shape_text(shape));
  }
  if (const std::size_t flags = untyped ? 7 : 6;
      arguments.items.size() > flags && !arguments.items[flags]->items.empty()) {
    throw UnsupportedTensor("it is a lazily negated view. Save its resolve_neg()");
  }
  return strided(storage, shape, arguments.item(3).as_shape(), arguments.item(1).as_integer());
}

bool is_numpy_array(const PickleNode& call) {
  const std::string_view function = call.function();
  return function.starts_with("numpy.") &&
         (function.ends_with(".multiarray._reconstruct") ||
          function.ends_with(".numeric._frombuffer") || function.ends_with(".multiarray.scalar"));
}

std::optional<Tensor> rebuild_numpy(const PickleNode& call, Strings& warnings) {
  const auto array = [&](const PickleNode& data, const PickleNode& dtype, const Shape& shape,
                         bool is_fortran) -> std::optional<Tensor> {
    const std::string descr = descr_of(dtype);
    if (descr.find_first_of("OUS") == 1) return std::nullopt;
    if (dtype.state != nullptr && dtype.state->items.size() > 3 &&
        !dtype.state->item(3).items.empty())
      throw UnsupportedTensor("it is an array of records. Save each field as an array");
    return numpy_array(bytes_in(data).value_or(Bytes{}), descr, shape, is_fortran, warnings);
  };
  if (call.function().ends_with("scalar"))
    return array(call.argument(1), call.argument(0), {}, false);
  if (call.function().ends_with("_frombuffer")) {
    if (call.argument(3).text == "K")
      throw UnsupportedTensor("its axes are permuted. Save its copy()");
    return array(call.argument(0), call.argument(1), call.argument(2).as_shape(),
                 call.argument(3).text == "F");
  }
  // The state is a version, the shape, the dtype, whether it is in Fortran's order, and the data.
  if (call.state == nullptr) throw InputError("its record is incomplete");
  const PickleNode& state = *call.state;
  return array(state.item(4), state.item(2), state.item(1).as_shape(), state.item(3).integer != 0);
}

bool is_legacy_file(const Bytes& bytes) {
  // The first pickle is the number 0x1950a86a20f9469cfc6c, after a frame in later protocols.
  constexpr std::string_view kMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  const auto at = bytes.text().substr(0, 32).find(kMagic);
  return at == 2 || at == 11;
}

LegacyFile parse_legacy_file(Bytes& rest) {
  if (!is_legacy_file(rest)) throw InputError("its storage is damaged");
  for (int header = 0; header < 3; ++header) std::ignore = parse_pickle(rest);
  LegacyFile file{parse_pickle(rest), {}};
  std::map<std::string, std::string> types;
  for (const PickleNode& node : file.pickle.nodes) {
    if (!node.is_persistent("storage")) continue;
    types[node.argument(2).text] = node.argument(1).text;
    if (node.arguments->items.size() > 5 && !node.argument(5).items.empty())
      throw InputError(
          "it has a view of a storage, as PyTorch 0.4 wrote. Load it, and save it again");
  }
  const Pickle keys = parse_pickle(rest);
  for (const PickleNode* key : keys.root->items) {
    const std::string& type = types[key->text];
    Index width = type == "torch.ComplexDoubleStorage" ? 16 : 8;
    if (!type.starts_with("torch.Complex")) width = bytes_of(torch_dtype(type));
    const auto count = static_cast<Index>(rest.little_endian(0, 8, "a storage's size"));
    const Bytes data = rest.part(8, element_count({count, width}), "a storage");
    file.storages.by_key[key->text] = data;
    rest = rest.from(8 + data.size, "a storage");
  }
  return file;
}

}  // namespace shardiff
