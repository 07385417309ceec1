#include <filesystem>

#include "mutation.hpp"
#include "shardiff/io/checkpoint.hpp"
#include "shardiff/io/text_file.hpp"

namespace shardiff {
namespace {

using FolderFiles = std::map<std::string, Bytes>;

FolderFiles files_of(const std::string& checkpoint) {
  FolderFiles files;
  for (const auto& entry :
       std::filesystem::directory_iterator(test_data("checkpoints/" + checkpoint)))
    files[entry.path().filename()] = bytes_from(read_text(entry.path()));
  return files;
}

Checkpoint checkpoint_from(const FolderFiles& files) {
  Folder folder;
  for (const auto& entry : files) folder.names.push_back(entry.first);
  folder.open = [&](const std::string& name) {
    return files.contains(name) ? std::optional(files.at(name)) : std::nullopt;
  };
  SavedModel model = parse_folder(folder);
  if (!model.parts.contains("")) throw InputError("none of its files has the model");
  return model.parts[""].checkpoint;
}

Box counting_box(const Shape& offsets, const Shape& sizes) {
  std::vector<float> values;
  for (Index row = 0; row < sizes[0]; ++row) {
    for (Index col = 0; col < sizes[1]; ++col)
      values.push_back(static_cast<float>((10 * (offsets[0] + row)) + offsets[1] + col));
  }
  return {offsets, Tensor::from(DType::fp32, sizes, values)};
}

// Changes one of a zip's pickles in place, since most changes to the whole would miss them all.
std::string with_mutated_pickle(std::string text, Dice& dice) {
  std::vector<std::size_t> starts;
  for (auto at = text.find("\x80\x02"); at != std::string::npos; at = text.find("\x80\x02", at + 1))
    starts.push_back(at);
  if (starts.empty()) return mutated(text, dice);
  const std::size_t start = starts[dice.between(0, std::ssize(starts) - 1)];
  const std::size_t length = std::min(text.find("PK\x07\x08", start), text.size()) - start;
  std::string pickle = mutated(text.substr(start, length), dice);
  pickle.resize(length, '.');
  return text.replace(start, length, pickle);
}

std::string damaged(const Bytes& bytes, Dice& dice) {
  const std::string text(bytes.text());
  return dice.between(0, 3) == 0 ? mutated(text, dice) : with_mutated_pickle(text, dice);
}

}  // namespace

TEST_CASE("boxes of any sizes make up the whole") {
  const std::vector<Box> pinwheel{counting_box({0, 0}, {1, 2}), counting_box({0, 2}, {2, 1}),
                                  counting_box({2, 1}, {1, 2}), counting_box({1, 0}, {2, 1}),
                                  counting_box({1, 1}, {1, 1})};
  CHECK(bitwise_equal(assemble({3, 3}, pinwheel), counting_box({0, 0}, {3, 3}).tensor));
  const auto refused = [](const std::vector<Box>& boxes, const char* reason) {
    return refuses([&] { std::ignore = assemble({3, 3}, boxes); }, reason);
  };
  CHECK(refused({pinwheel.begin(), pinwheel.end() - 1}, "no chunk holds [1:2, 1:2]"));
  CHECK(refused({counting_box({0, 0}, {2, 3}), counting_box({1, 0}, {2, 3})},
                "2 chunks overlap in [1:2, 0:3]"));
  CHECK(refused({counting_box({1, 0}, {3, 3})}, "lies outside its shape"));
}

TEST_CASE("every form of one model has the same tensors") {
  const TensorMap whole = checkpoint_from(files_of("hf")).file.tensors;
  REQUIRE(whole.size() == 5);
  for (const char* form : {"dcp", "dcp-safetensors", "dcp-hf", "dtensors", "zero2", "zero3"}) {
    INFO(form);
    const TensorFile file = checkpoint_from(files_of(form)).file;
    CHECK(file.unreached.empty());
    for (const auto& [name, tensor] : whole) CHECK(bitwise_equal(file.tensors.at(name), tensor));
  }
}

TEST_CASE("a checkpoint without one of its files is never whole") {
  for (const char* form : {"hf", "dcp", "dcp-safetensors", "dtensors", "zero2", "zero3"}) {
    const FolderFiles all = files_of(form);
    const std::size_t count = checkpoint_from(all).file.tensors.size();
    for (const auto& entry : all) {
      INFO(form << "/" << entry.first);
      FolderFiles fewer = all;
      fewer.erase(entry.first);
      try {
        const TensorFile file = checkpoint_from(fewer).file;
        // The index, and stage 3's other model files, have nothing that the rest lacks.
        CHECK((!file.unreached.empty() || file.tensors.size() == count));
      } catch (const InputError& error) {
        CHECK(std::string_view(error.what()).size() > 20);
      }
    }
  }
}

TEST_CASE("damaged checkpoints and objects are read or refused, and nothing else") {
  const char* rounds = std::getenv("SHARDIFF_READER_MUTATIONS");
  std::vector<FolderFiles> folders;
  for (const char* form : {"hf", "dcp", "dcp-safetensors", "dcp-hf", "dtensors", "zero2", "zero3",
                           "megatron", "objects"})
    folders.push_back(files_of(form));
  const char* seed = std::getenv("SHARDIFF_MUTATION_SEED");
  Dice dice(seed != nullptr ? seed : "checkpoints");
  std::map<bool, Index> outcomes;
  for (Index round = to_integer(rounds != nullptr ? rounds : "").value_or(3000); round > 0;
       --round) {
    // Half of the rounds go to single files.
    const bool is_single = round % 2 == 0;
    FolderFiles files =
        is_single ? folders.back() : folders[dice.between(0, std::ssize(folders) - 2)];
    auto& [name, bytes] = *std::next(files.begin(), dice.between(0, std::ssize(files) - 1));
    bytes = bytes_from(damaged(bytes, dice));
    const Bytes& changed = bytes;
    ++outcomes[reads(
        [&] { return is_single ? parse_tensor_file(changed) : checkpoint_from(files).file; })];
  }
  CHECK(outcomes[true] > outcomes[false] / 20);
  CHECK(outcomes[false] > outcomes[true] / 20);
}

}  // namespace shardiff
