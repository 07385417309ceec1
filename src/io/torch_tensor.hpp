#pragma once

#include "pickle.hpp"
#include "shardiff/io/tensor_file.hpp"

// One tensor, from the call that PyTorch or NumPy would rebuild it with.
namespace shardiff {

// The bytes that a pickle's tensors refer to, by key.
struct Storages {
  std::map<std::string, Bytes> by_key;
  bool big_endian = false;
};

// By the name of a storage class or a dtype, such as torch.FloatStorage or torch.bfloat16.
[[nodiscard]] DType torch_dtype(const std::string& name);

// A string, or the call by which protocol 2 spells bytes. Nothing for anything else.
[[nodiscard]] std::optional<Bytes> bytes_in(const PickleNode& node);

// All of a storage: one that is referred to by a key, or that a plain pickle has inside it.
[[nodiscard]] Tensor storage_tensor(const PickleNode& storage, const Storages& storages,
                                    std::optional<DType> dtype = std::nullopt);
[[nodiscard]] Tensor rebuild_tensor(std::string_view function, const PickleNode& arguments,
                                    const Storages& storages);

[[nodiscard]] bool is_numpy_array(const PickleNode& call);
// Nothing for an array of objects or strings.
[[nodiscard]] std::optional<Tensor> rebuild_numpy(const PickleNode& call, Strings& warnings);

// Where the local tensor lies in the whole, by a DTensor's `_spec`.
[[nodiscard]] PartialTensor place_dtensor(const Tensor& local, const Shape& whole,
                                          const PickleNode& spec);

// What torch.save wrote before 1.6: three small pickles, the object's, and then the storages.
struct LegacyFile {
  Pickle pickle;
  Storages storages;
};
[[nodiscard]] bool is_legacy_file(const Bytes& bytes);
[[nodiscard]] LegacyFile parse_legacy_file(Bytes& rest);

}  // namespace shardiff
