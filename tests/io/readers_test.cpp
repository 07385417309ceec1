#include <cstring>
#include <filesystem>
#include <set>

#include "mutation.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/hash.hpp"

namespace shardiff {
namespace {

using std::string_literals::operator""s;

std::string fixture(const std::string& name) { return test_data("files/" + name); }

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

TEST_CASE("a storage that no tensor uses is not passed over") {
  const TensorFile file =
      parse_torch({{"data.pkl", bytes_from("\x80\x02}."s)}, {"data/7", bytes_from("1234")}}, "");
  CHECK(file.unreached.at("storage 7") == "no tensor was found for these 4 bytes");
}

TEST_CASE("an array of records is set aside by name") {
  const std::string header = "{'descr': [('a', '<i4')], 'fortran_order': False, 'shape': (0,), }";
  const std::string array = "\x93NUMPY\x01\0"s + static_cast<char>(header.size()) + '\0' + header;
  CHECK(parse_npz({{"rows.npy", bytes_from(array)}}).unsupported.contains("rows"));
}

TEST_CASE("a direction control in a name is shown as its code") {
  const std::string reversing{'a', '\xe2', '\x80', '\xae', 'b'};
  CHECK(printable(reversing) == "a\\u202eb");
  CHECK(printable("entrée – x") == "entrée – x");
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
