#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <set>

#include "../support.hpp"
#include "io/pickle.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/hash.hpp"

namespace shardiff {
namespace {

using std::string_literals::operator""s;

std::string fixture(const std::string& name) {
  const char* folder = std::getenv("SHARDIFF_TEST_DATA");
  return fmt::format("{}/files/{}", folder != nullptr ? folder : "tests/data", name);
}

// In a buffer of exactly its size, so that a sanitizer sees any read past the end.
Bytes bytes_from(const std::string& text) {
  const auto owner = std::make_shared<std::vector<char>>(text.begin(), text.end());
  return {{owner, reinterpret_cast<const std::byte*>(owner->data())}, std::ssize(text)};
}

std::string mutated(std::string text, Dice& dice) {
  for (Index change = dice.between(1, 4); change > 0 && !text.empty(); --change) {
    const auto at = static_cast<std::size_t>(dice.between(0, std::ssize(text) - 1));
    const Index kind = dice.between(0, 9);
    if (kind == 0) text.resize(at);
    if (kind == 1) text.insert(at, text.substr(at / 2, 8));
    if (kind == 2) text.replace(at, 4, "\xff\xff\xff\x7f");
    if (kind > 2)
      text[at] = static_cast<char>(kind > 6 ? dice.between('0', '9') : dice.between(0, 255));
  }
  return text;
}

// Whether a file was read. Anything but a refusal escapes, and fails the test.
bool reads(const std::function<TensorFile()>& parse) {
  try {
    for (const auto& [name, tensor] : parse().tensors)
      std::ignore = hash_of(
          slice(tensor.flattened(), 0,
                {std::max<Index>(tensor.size() - 4096, 0), std::min<Index>(tensor.size(), 4096)}));
    return true;
  } catch (const InputError&) {
    return false;
  }
}

TensorFile torch_file(const std::string& pickle) {
  return parse_torch({{"data.pkl", bytes_from(pickle)}}, "");
}

}  // namespace

TEST_CASE("a stored zip member is mapped in place, at its true offset") {
  const Bytes file = map_file(fixture("stored.npz"));
  const Bytes member = open_zip(file).at("x.npy");
  CHECK(member.data.get() == file.data.get() + file.text().find("\x93NUMPY"));
}

TEST_CASE("nested names are joined with dots, and tied weights share storage") {
  const TensorFile file = read_tensor_file(fixture("nested-checkpoint.pt"));
  CHECK(file.tensors.at("grads.1").dtype() == DType::boolean);
  CHECK(file.storage.at("model.up.weight") == file.storage.at("model.down.weight"));
  CHECK(file.storage.at("model.up.weight") != file.storage.at("model.up.bias"));
}

TEST_CASE("a call in a pickle is skipped by name, and not made") {
  const TensorFile file = torch_file("\x80\x02}U\x04hookcbuiltins\nprint\nU\x02hi\x85Rs.");
  CHECK(file.tensors.empty());
  CHECK(file.warnings == Strings{"skipped 'hook', a builtins.print object"});
}

TEST_CASE("a sparse tensor is set aside by name") {
  const TensorFile file = torch_file("\x80\x02}U\x01wctorch._utils\n_rebuild_sparse_tensor\n)Rs.");
  CHECK(file.tensors.empty());
  CHECK(file.unsupported.at("w").find("to_dense()") != std::string::npos);
}

TEST_CASE("pickles that are cyclic, deep or exponential end quickly") {
  CHECK(torch_file("\x80\x02]q\x00h\x00\x61."s).tensors.empty());
  CHECK(
      refuses([] { torch_file("\x80\x02)" + std::string(100, '\x85') + '.'); }, "deeper than 64"));
  std::string doubling = "\x80\x02)";
  for (int level = 0; level < 60; ++level) doubling += "2\x86";
  CHECK(refuses([&] { torch_file(doubling + '.'); }, "repeat without bound"));
}

TEST_CASE("a header over the limit is refused before it is read") {
  CHECK(refuses([] { std::ignore = parse_tensor_file(bytes_from("\xff\xff\xff\x7f\0\0\0\0{}"s)); },
                "the limit is 100 MB"));
}

TEST_CASE("damaged files are read or refused, and nothing else") {
  std::set<std::string> paths;
  for (const auto& entry : std::filesystem::directory_iterator(fixture("")))
    paths.insert(entry.path());
  Dice dice("fuzz");
  std::map<bool, Index> outcomes;
  for (const auto& path : paths) {
    INFO(path);
    const std::string original = read_text(path).substr(0, 8192);
    for (int round = 0; round < 300; ++round)
      ++outcomes[reads([&] { return parse_tensor_file(bytes_from(mutated(original, dice))); })];
  }
  // Most changes to a whole archive would miss its pickle.
  for (const char* name : {"nested-checkpoint", "fp8", "slice-of-larger", "protocol-4"}) {
    Archive archive = open_zip(map_file(fixture(name + ".pt"s)));
    const std::string member = name + "/data.pkl"s;
    const std::string original(archive.at(member).text());
    for (int round = 0; round < 3000; ++round) {
      archive[member] = bytes_from(mutated(original, dice));
      ++outcomes[reads([&] { return parse_torch(archive, name + "/"s); })];
    }
  }
  CHECK(outcomes[true] > 1000);
  CHECK(outcomes[false] > 1000);
}

}  // namespace shardiff
