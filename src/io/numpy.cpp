#include "numpy.hpp"

#include <algorithm>
#include <array>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

// NumPy has no code for ml_dtypes' types: bfloat16 and float8_e4m3fn are saved as raw bytes, and
// float8_e5m2 as a one-byte float.
constexpr std::array<std::pair<std::string_view, DType>, 15> kNumpyTypes{{
    {"f8", DType::fp64},
    {"f4", DType::fp32},
    {"f2", DType::fp16},
    {"V2", DType::bf16},
    {"V1", DType::e4m3},
    {"f1", DType::e5m2},
    {"i1", DType::int8},
    {"i2", DType::int16},
    {"i4", DType::int32},
    {"i8", DType::int64},
    {"u1", DType::uint8},
    {"u2", DType::uint16},
    {"u4", DType::uint32},
    {"u8", DType::uint64},
    {"b1", DType::boolean},
}};

// What follows `'key':` in the header, which is a Python dict literal.
std::string_view header_field(std::string_view header, std::string_view key) {
  const auto at = header.find(fmt::format("'{}':", key));
  if (at == std::string_view::npos) throw InputError("its .npy header has no '{}'", key);
  return trimmed(header.substr(at + key.size() + 3));
}

std::string_view enclosed(std::string_view text, char open, char close, std::string_view what) {
  const auto end = text.find(close, 1);
  if (!text.starts_with(open) || end == std::string_view::npos) {
    throw InputError("its .npy header has an unsupported {}: {:.40}", what, text);
  }
  return text.substr(1, end - 1);
}

DType numpy_dtype(std::string_view descr, Strings& warnings) {
  const std::string_view code = descr.substr(std::min<std::size_t>(1, descr.size()));
  if (code == "V1")
    warnings.emplace_back("NumPy does not record which 8-bit float an array holds: read as e4m3");
  for (const auto& [known, dtype] : kNumpyTypes) {
    if (known == code) return dtype;
  }
  throw UnsupportedTensor("it has the unsupported dtype {:.40}", descr);
}

}  // namespace

Tensor numpy_array(const Bytes& data, std::string_view descr, const Shape& shape, bool is_fortran,
                   Strings& warnings) {
  Tensor tensor = data.as_tensor(numpy_dtype(descr, warnings), shape, "the data");
  if (is_fortran && tensor.size() > 0) {
    Shape strides(shape.size(), 1);
    for (std::size_t dim = 1; dim < shape.size(); ++dim)
      strides[dim] = strides[dim - 1] * shape[dim - 1];
    tensor = strided(tensor.flattened(), shape, strides, 0);
  }
  return descr.starts_with('>') ? byte_swapped(tensor) : tensor;
}

TensorFile parse_npy(Bytes& rest, int depth) {
  if (!rest.text().starts_with("\x93NUMPY")) throw InputError("it is not a .npy array");
  const Index length_bytes = rest.little_endian(6, 1, "the version") == 1 ? 2 : 4;
  const auto length = rest.little_endian(8, length_bytes, "the header's length");
  require_header_within_limit(length);
  const Bytes header_bytes = rest.part(8 + length_bytes, static_cast<Index>(length), "the header");
  const std::string_view header = header_bytes.text();
  rest = rest.from(8 + length_bytes + header_bytes.size, "the data");
  if (header_field(header, "descr").starts_with('['))
    throw UnsupportedTensor("it is an array of records. Save each field as an array");
  const auto descr = enclosed(header_field(header, "descr"), '\'', '\'', "dtype");
  if (descr == "|O") return parse_pickled(rest, depth);
  Shape shape;
  for (const auto& extent :
       split(enclosed(header_field(header, "shape"), '(', ')', "shape"), ',')) {
    if (!extent.empty()) shape.push_back(to_integer(extent).value_or(-1));
  }
  TensorFile file;
  if (descr.find_first_of("US") == 1) {
    shape.insert(shape.end(), {to_integer(descr.substr(2)).value_or(-1), descr[1] == 'U' ? 4 : 1});
    rest = rest.from(element_count(shape), "the data");
    file.warnings.emplace_back("skipped an array of strings");
    return file;
  }
  const Tensor& tensor = file.tensors[kBareTensor] = numpy_array(
      rest, descr, shape, header_field(header, "fortran_order").starts_with("True"), file.warnings);
  rest = rest.from(tensor.byte_count(), "the data");
  return file;
}

TensorFile parse_npz(const Archive& archive, int depth) {
  constexpr std::string_view kSuffix = ".npy";
  TensorFile file;
  for (auto [member, rest] : archive) {
    if (!member.ends_with(kSuffix))
      throw InputError("it is a zip file, but neither .npz nor torch.save's: it holds '{}'",
                       member);
    const std::string name = member.substr(0, member.size() - kSuffix.size());
    try {
      TensorFile array = parse_npy(rest, depth);
      if (rest.size > 0) throw InputError("{} follow its data", counted(rest.size, "byte"));
      for (auto& warning : array.warnings) warning = fmt::format("'{}': {}", name, warning);
      file.add(std::move(array), name);
    } catch (const UnsupportedTensor& reason) {
      file.unsupported[name] = reason.what();
    } catch (const InputError& error) {
      throw InputError("'{}': {}", name, error.what());
    }
  }
  return file;
}

}  // namespace shardiff
