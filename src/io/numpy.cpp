#include <algorithm>
#include <array>

#include "shardiff/io/tensor_file.hpp"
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

// An array of strings or objects: not a tensor, so an archive can do without it.
class NotNumeric : public InputError {
 public:
  using InputError::InputError;
};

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
  if (code.find_first_of("OUS") == 0)
    throw NotNumeric("it holds strings or Python objects, not numbers");
  throw UnsupportedTensor("it has the unsupported dtype {:.40}", descr);
}

}  // namespace

Tensor parse_npy(const Bytes& bytes, Strings& warnings) {
  if (!bytes.text().starts_with("\x93NUMPY")) throw InputError("it is not a .npy array");
  const Index length_bytes = bytes.little_endian(6, 1, "the version") == 1 ? 2 : 4;
  const auto length = bytes.little_endian(8, length_bytes, "the header's length");
  require_header_within_limit(length);
  const auto header = bytes.part(8 + length_bytes, static_cast<Index>(length), "the header").text();
  const auto descr = enclosed(header_field(header, "descr"), '\'', '\'', "dtype");
  const DType dtype = numpy_dtype(descr, warnings);
  Shape shape;
  for (const auto& extent :
       split(enclosed(header_field(header, "shape"), '(', ')', "shape"), ',')) {
    if (!extent.empty()) shape.push_back(to_integer(extent).value_or(-1));
  }
  const Index start = 8 + length_bytes + std::ssize(header);
  Tensor tensor =
      bytes.part(start, bytes.size - start, "the data").as_tensor(dtype, shape, "the data");
  if (header_field(header, "fortran_order").starts_with("True")) {
    Shape strides(shape.size(), 1);
    for (std::size_t dim = 1; dim < shape.size(); ++dim)
      strides[dim] = strides[dim - 1] * shape[dim - 1];
    tensor = strided(tensor.flattened(), shape, strides, 0);
  }
  return descr.starts_with('>') ? byte_swapped(tensor) : tensor;
}

TensorFile parse_npz(const Archive& archive) {
  constexpr std::string_view kSuffix = ".npy";
  TensorFile file;
  for (const auto& [member, bytes] : archive) {
    if (!member.ends_with(kSuffix))
      throw InputError("it is a zip file, but neither .npz nor torch.save's: it holds '{}'",
                       member);
    const std::string name = member.substr(0, member.size() - kSuffix.size());
    try {
      const Tensor tensor = parse_npy(bytes, file.warnings);
      file.tensors[name] = tensor;
    } catch (const NotNumeric& reason) {
      file.warnings.push_back(fmt::format("skipped '{}': {}", name, reason.what()));
    } catch (const UnsupportedTensor& reason) {
      file.unsupported[name] = reason.what();
    } catch (const InputError& error) {
      throw InputError("'{}': {}", name, error.what());
    }
  }
  return file;
}

}  // namespace shardiff
