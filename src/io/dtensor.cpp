// Works out which runs of the whole tensor a saved DTensor holds, as PyTorch's placements cut them.
#include <algorithm>
#include <utility>

#include "shardiff/mesh/layout.hpp"
#include "shardiff/numeric/views.hpp"
#include "torch_tensor.hpp"

namespace shardiff {
namespace {

using HeldRuns = std::vector<Range>;  // of one dimension of the whole, in the local tensor's order

Index total_of(const HeldRuns& runs) {
  Index total = 0;
  for (const Range& run : runs) total += run.size;
  return total;
}

void append_part(const HeldRuns& runs, Range part, HeldRuns& out) {
  for (Index before = 0; const Range& run : runs) {
    const Index begin = std::max(part.begin, before);
    const Index end = std::min(part.end(), before + run.size);
    if (begin < end) out.push_back({run.begin + begin - before, end - begin});
    before += run.size;
  }
}

// A strided shard takes its chunk of each of several sections. A plain one has one section.
HeldRuns shard_of(const HeldRuns& runs, Index sections, Index ranks, Index position) {
  HeldRuns kept;
  for (const Range& section : chunks(total_of(runs), sections)) {
    const Range part = chunk(section.size, ranks, position);
    append_part(runs, {section.begin + part.begin, part.size}, kept);
  }
  if (std::ssize(kept) > kMaxRanks) throw InputError("its placements cut it into too many runs");
  return kept;
}

// PyTorch has kept a mesh's shape in three ways: as a tensor, one layout, and a layout for each
// axis.
Shape mesh_shape(const PickleNode& mesh) {
  const PickleNode* layout = mesh.find("_layout");
  if (layout == nullptr) return mesh.at("mesh").argument(2).as_shape();
  const PickleNode* axes = layout->find("axes");
  Shape sizes;
  for (const PickleNode* axis : (axes != nullptr ? *axes : layout->at("shape")).items) {
    const PickleNode& extents = axes != nullptr ? axis->at("shape") : *axis;
    sizes.push_back(extents.kind == PickleNode::Kind::integer ? extents.integer
                                                              : element_count(extents.as_shape()));
  }
  return sizes;
}

}  // namespace

PartialTensor place_dtensor(const Tensor& local, const Shape& whole, const PickleNode& spec) {
  const PickleNode& mesh = spec.at("mesh");
  const Shape sizes = mesh_shape(mesh);
  const Shape coordinate = mesh.at("_coordinate_on_dim").as_shape();
  PartialTensor part{whole, {}};
  if (coordinate.empty() || element_count(whole) == 0) {  // this rank is outside the mesh
    if (element_count(whole) == 0)
      part.boxes.push_back({Shape(whole.size()), filled(local.dtype(), whole, 0)});
    return part;
  }
  std::vector<HeldRuns> held;
  for (const Index extent : whole) held.push_back({{0, extent}});
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const PickleNode& placement = spec.at("placements").item(axis);
    if (placement.function().ends_with(".Replicate")) continue;
    if (!placement.function().ends_with("Shard"))
      throw UnsupportedTensor("it is a DTensor with a {} placement. Save its full_tensor()",
                              placement.function());
    const Index given = placement.at("dim").as_integer();
    const Index dim = given < 0 ? given + std::ssize(whole) : given;
    const PickleNode* factor = placement.find("split_factor");
    const Index sections = factor != nullptr ? factor->as_integer() : 1;
    if (dim < 0 || dim >= std::ssize(whole) || sections < 1 || sections > kMaxRanks ||
        axis >= coordinate.size() || coordinate[axis] < 0 || coordinate[axis] >= sizes[axis] ||
        sizes[axis] > Index{1} << 20)
      throw InputError("its placements do not fit its mesh");
    held[dim] = shard_of(held[dim], sections, sizes[axis], coordinate[axis]);
  }
  Shape expected(whole.size());
  std::ranges::transform(held, expected.begin(), total_of);
  if (element_count(expected) == 0 && local.size() == 0) return part;
  if (expected != local.shape())
    throw UnsupportedTensor(
        "its local tensor is {}, and its placements give {}. Save its full_tensor()",
        shape_text(local.shape()), shape_text(expected));
  part.boxes = {{{}, local}};
  for (int dim = 0; dim < local.dimensions(); ++dim) {
    if (std::ssize(part.boxes) * std::ssize(held[dim]) > kMaxRanks)
      throw InputError("its placements cut it into too many runs");
    for (const Box& box : std::exchange(part.boxes, {})) {
      for (Index before = 0; const Range& run : held[dim]) {
        part.boxes.push_back({box.offsets, slice(box.tensor, dim, {before, run.size})});
        part.boxes.back().offsets.push_back(run.begin);
        before += run.size;
      }
    }
  }
  return part;
}

}  // namespace shardiff
