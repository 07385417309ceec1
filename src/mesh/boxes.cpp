#include "shardiff/mesh/boxes.hpp"

#include <algorithm>

#include "shardiff/numeric/text.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

constexpr Index kMostBoxCuts = 1'000'000;

// Cuts the whole at every box's edges, one dimension at a time. Each cell must then have one box.
class BoxAssembler {
 public:
  explicit BoxAssembler(const Shape& shape)
      : shape_(shape), offsets_(shape.size()), sizes_(shape) {}

  Tensor join(const std::vector<Box>& boxes, int dim) {
    if (boxes.empty()) throw IncompleteTensor("no chunk holds {}", box_text(offsets_, sizes_));
    if (dim == std::ssize(shape_)) {
      if (boxes.size() > 1)
        throw IncompleteTensor("{} chunks overlap in {}", boxes.size(), box_text(offsets_, sizes_));
      return boxes.front().tensor;
    }
    Shape edges{0, shape_[dim]};
    for (const Box& box : boxes)
      edges.insert(edges.end(), {box.offsets[dim], box.offsets[dim] + box.tensor.extent(dim)});
    std::ranges::sort(edges);
    edges.erase(std::ranges::unique(edges).begin(), edges.end());
    std::vector<std::vector<Box>> slabs(edges.size() - 1);
    for (const Box& box : boxes) {
      const Index first = box.offsets[dim];
      for (auto edge = std::ranges::lower_bound(edges, first);
           *edge < first + box.tensor.extent(dim); ++edge) {
        if (++cuts_ > kMostBoxCuts)
          throw InputError("its chunks make too many pieces; the limit is {}", kMostBoxCuts);
        slabs[edge - edges.begin()].push_back(
            {box.offsets, slice(box.tensor, dim, {*edge - first, edge[1] - *edge})});
      }
    }
    std::vector<Tensor> parts;
    for (std::size_t slab = 0; slab < slabs.size(); ++slab) {
      offsets_[dim] = edges[slab];
      sizes_[dim] = edges[slab + 1] - edges[slab];
      parts.push_back(join(slabs[slab], dim + 1));
    }
    offsets_[dim] = 0;
    sizes_[dim] = shape_[dim];
    return concatenate(parts, dim);
  }

 private:
  const Shape& shape_;
  Shape offsets_;  // of the cell that is being filled
  Shape sizes_;
  Index cuts_ = 0;
};

}  // namespace

std::string box_text(const Shape& offsets, const Shape& sizes) {
  Strings runs;
  for (std::size_t dim = 0; dim < std::min(offsets.size(), sizes.size()); ++dim)
    runs.push_back(fmt::format(
        "{}:{}", offsets[dim],
        static_cast<std::uint64_t>(offsets[dim]) + static_cast<std::uint64_t>(sizes[dim])));
  return '[' + joined(runs, ", ") + ']';
}

Tensor assemble(const Shape& shape, std::vector<Box> boxes) {
  if (element_count(shape) == 0)
    return filled(boxes.empty() ? DType::fp32 : boxes.front().tensor.dtype(), shape, 0);
  std::erase_if(boxes, [](const Box& box) { return box.tensor.size() == 0; });
  for (const auto& [offsets, tensor] : boxes) {
    bool fits = offsets.size() == shape.size() && tensor.shape().size() == shape.size();
    for (std::size_t dim = 0; fits && dim < shape.size(); ++dim)
      fits = offsets[dim] >= 0 && offsets[dim] <= shape[dim] - tensor.shape()[dim];
    if (!fits)
      throw IncompleteTensor("its chunk {} lies outside its shape {}",
                             box_text(offsets, tensor.shape()), shape_text(shape));
    if (tensor.dtype() != boxes.front().tensor.dtype())
      throw IncompleteTensor("it has chunks in {} and in {}", name_of(boxes.front().tensor.dtype()),
                             name_of(tensor.dtype()));
  }
  return BoxAssembler(shape).join(boxes, 0);
}

}  // namespace shardiff
