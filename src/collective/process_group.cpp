#include "shardiff/collective/process_group.hpp"

#include <fmt/format.h>

#include "deadline.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/buffer.hpp"

namespace shardiff {

Tensor ProcessGroup::exchanged(Exchange kind, const MeshAxis& axis, const Tensor& in,
                               Shape out_shape) {
  const Index count = element_count(out_shape);
  const TensorBuilder out(in.dtype(), std::move(out_shape));
  const Tensor source = in.in_memory();
  const Deadline deadline(timeout_, fmt::format("a collective on rank {}", rank_));
  if (count > 0) exchange(kind, axis, source, out.data(), count);
  return out.finish();
}

PerRank ProcessGroup::all_reduce(const PerRank& parts, const Reduction& reduction) {
  return {exchanged(Exchange::all_reduce, reduction.axis, parts.front(), parts.front().shape())};
}

PerRank ProcessGroup::reduce_scatter(const PerRank& parts, const Reduction& reduction) {
  return {exchanged(Exchange::reduce_scatter, reduction.axis, parts.front(),
                    {parts.front().size() / reduction.axis.size})};
}

PerRank ProcessGroup::all_gather(const PerRank& parts, const MeshAxis& axis) {
  return {exchanged(Exchange::all_gather, axis, parts.front(), {parts.front().size() * axis.size})};
}

std::vector<TensorMap> ProcessGroup::collect(std::vector<TensorMap> hosted_tensors) {
  if (rank_ > 0) {
    std::string encoded;
    encode_safetensors({.tensors = hosted_tensors.front()},
                       [&](std::string_view bytes) { encoded += bytes; });
    const Index size = std::ssize(encoded);
    const Deadline deadline(timeout_, fmt::format("rank 0 to take rank {}'s results", rank_));
    send_to_first(reinterpret_cast<const std::byte*>(&size), sizeof(size));
    send_to_first(reinterpret_cast<const std::byte*>(encoded.data()), size);
    return {};
  }
  for (Index rank = 1; rank < ranks_; ++rank) {
    const Deadline deadline(timeout_, fmt::format("the results of rank {}", rank));
    Index size = 0;
    receive_from(rank, reinterpret_cast<std::byte*>(&size), sizeof(size));
    const auto encoded = allocate_bytes(size);
    receive_from(rank, encoded.get(), size);
    hosted_tensors.push_back(parse_safetensors({encoded, size}).tensors);
  }
  return hosted_tensors;
}

}  // namespace shardiff
