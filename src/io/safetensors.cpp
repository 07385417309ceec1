#include <algorithm>
#include <array>
#include <list>

#include "shardiff/config/json.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {
namespace {

// In the order of DType.
constexpr std::array<std::string_view, 19> kSafetensorsTypes{
    "F64",         "F32",         "F32",     "F16", "BF16", "F8_E4M3", "F8_E5M2",
    "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "I8",  "I16",  "I32",     "I64",
    "U8",          "U16",         "U32",     "U64", "BOOL"};
constexpr Index kLengthBytes = 8;

Shape whole_numbers(const nlohmann::json& list, const std::string& name) {
  if (!list.is_array() ||
      !std::ranges::all_of(list, [](const auto& item) { return item.is_number_unsigned(); })) {
    throw InputError("the shape or offsets of '{}' are not lists of whole numbers", name);
  }
  return list.get<Shape>();
}

void add_entry(const std::string& name, const nlohmann::json& entry, const Bytes& data,
               TensorFile& file) {
  const auto type = entry.at("dtype").get<std::string>();
  const auto* known = std::ranges::find(kSafetensorsTypes, type);
  if (known == kSafetensorsTypes.end()) {
    file.unsupported[name] = "it has the unsupported dtype " + type;
    return;
  }
  const auto dtype = static_cast<DType>(known - kSafetensorsTypes.begin());
  const Shape shape = whole_numbers(entry.at("shape"), name);
  const Shape offsets = whole_numbers(entry.at("data_offsets"), name);
  const Index length = element_count(shape) * bytes_of(dtype);
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      offsets[1] - offsets[0] != length) {
    throw InputError("the offsets of '{}' do not fit its shape {}", name, shape_text(shape));
  }
  const auto what = fmt::format("'{}'", name);
  file.tensors[name] = data.part(offsets[0], length, what).as_tensor(dtype, shape, what);
}

void require_no_gap(std::vector<Shape> runs, Index size) {
  runs.push_back({size, size});
  std::ranges::sort(runs);
  Index covered = 0;
  for (const Shape& run : runs) {
    if (run.size() != 2) continue;
    if (run[0] > covered && covered < size)
      throw InputError("{} of its data, from offset {}, belong to no tensor. Save or copy it again",
                       counted(std::min(run[0], size) - covered, "byte"), covered);
    covered = std::max(covered, run[1]);
  }
}

}  // namespace

TensorFile parse_safetensors(const Bytes& bytes) {
  const auto length = bytes.little_endian(0, kLengthBytes, "the header's length");
  require_header_within_limit(length);
  const Bytes header = bytes.part(kLengthBytes, static_cast<Index>(length), "the header");
  const Bytes data =
      bytes.part(kLengthBytes + header.size, bytes.size - kLengthBytes - header.size, "the data");
  TensorFile file;
  std::vector<Shape> runs;
  try {
    // Sorted JSON: the ordered kind takes quadratic time over a header of many tensors.
    const auto entries = nlohmann::json::parse(header.text());
    for (const auto& [name, entry] : entries.items()) {
      if (name != "__metadata__") {
        add_entry(name, entry, data, file);
        runs.push_back(whole_numbers(entry.at("data_offsets"), name));
      } else if (!entry.is_null()) {
        entry.get_to(file.metadata);
      }
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError("its safetensors header is damaged: {:.160}", error.what());
  }
  require_no_gap(std::move(runs), data.size);
  return file;
}

void encode_safetensors(const TensorFile& file,
                        const std::function<void(std::string_view)>& write) {
  Json header = Json::object();
  if (!file.metadata.empty()) header["__metadata__"] = file.metadata;
  Index offset = 0;
  for (const auto& [name, tensor] : file.tensors) {
    header[name] = {{"dtype", kSafetensorsTypes[static_cast<std::size_t>(tensor.dtype())]},
                    {"shape", tensor.shape()},
                    {"data_offsets", {offset, offset + tensor.byte_count()}}};
    offset += tensor.byte_count();
  }
  std::string text = json_text(header);
  text.append((kLengthBytes - (text.size() % kLengthBytes)) % kLengthBytes, ' ');
  const std::uint64_t length = text.size();

  write({reinterpret_cast<const char*>(&length), sizeof(length)});
  write(text);
  std::vector<std::byte> scratch;
  for (const auto& [name, tensor] : file.tensors) {
    for (Index begin = 0; begin < tensor.size(); begin += kGrain) {
      const Index count = std::min(kGrain, tensor.size() - begin);
      write({reinterpret_cast<const char*>(tensor.bytes(begin, count, scratch)),
             static_cast<std::size_t>(count * bytes_of(tensor.dtype()))});
    }
  }
}

void write_safetensors(const std::map<std::string, TensorFile>& files) {
  std::list<OutputFile> drafts;
  for (const auto& [path, file] : files) {
    OutputFile& out = drafts.emplace_back(path);
    encode_safetensors(file, [&](std::string_view bytes) { out.write(bytes); });
    out.close();
  }
  commit_together(drafts);
}

}  // namespace shardiff
