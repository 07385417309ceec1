// Joins the parts that ranks saved of each tensor.
#include <algorithm>
#include <utility>

#include "formats.hpp"

namespace shardiff {
namespace {

struct HeldBox {
  Box box;
  std::size_t rank;
};

// Equal boxes are replicas, of which the first is used.
void join_boxes(const std::string& name, const Shape& shape, const std::vector<HeldBox>& held,
                const Strings& files, Checkpoint& joined) {
  std::map<std::pair<Shape, Shape>, const HeldBox*> firsts;
  std::vector<Box> boxes;
  for (const HeldBox& each : held) {
    const auto [first, is_new] =
        firsts.try_emplace({each.box.offsets, each.box.tensor.shape()}, &each);
    if (is_new) boxes.push_back(each.box);
    if (!is_new && !joined.odd_replicas.contains(name) &&
        !bitwise_equal(first->second->box.tensor, each.box.tensor))
      joined.odd_replicas[name] =
          fmt::format("{} and {} both hold {}, with different bits", files[first->second->rank],
                      files[each.rank], box_text(each.box.offsets, each.box.tensor.shape()));
  }
  add_assembled(name, {shape, boxes}, joined.file);
}

}  // namespace

void add_assembled(const std::string& name, PartialTensor part, TensorFile& file) {
  try {
    file.tensors[name] = assemble(part.shape, std::move(part.boxes));
  } catch (const IncompleteTensor& reason) {
    file.unreached[name] = reason.what();
  } catch (const InputError& error) {
    throw InputError("tensor '{}': {}", name, error.what());
  }
}

Checkpoint join_ranks(std::vector<TensorFile> ranks, const Strings& names) {
  Checkpoint joined{{}, fmt::format("the DTensors of {}", counted(std::ssize(ranks), "rank"))};
  std::map<std::string, std::pair<Shape, std::vector<HeldBox>>> all;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    TensorFile& file = ranks[rank];
    for (const auto& [name, tensor] : std::exchange(file.tensors, {}))
      file.parts[name] = {tensor.shape(), {{Shape(tensor.shape().size()), tensor}}};
    for (const auto& [name, part] : std::exchange(file.parts, {})) {
      auto& [shape, held] = all.try_emplace(name, part.shape, std::vector<HeldBox>{}).first->second;
      if (shape != part.shape)
        file.unreached[name] = fmt::format("it is {} in {}, and {} in an earlier rank's file",
                                           shape_text(part.shape), names[rank], shape_text(shape));
      for (const Box& box : part.boxes) held.push_back({box, rank});
    }
    if (rank > 0) file.numbers.clear();
    file.storage.clear();
    joined.file.add(std::move(file));
  }
  for (const auto& [name, entry] : all) {
    if (!joined.file.unreached.contains(name) && !joined.file.unsupported.contains(name))
      join_boxes(name, entry.first, entry.second, names, joined);
  }
  return joined;
}

}  // namespace shardiff
