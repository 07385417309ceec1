#pragma once

#include "shardiff/io/tensor_file.hpp"

namespace shardiff {

// `descr` is NumPy's code for a dtype, such as "<f4". Throws UnsupportedTensor for one that is no
// plain number.
[[nodiscard]] Tensor numpy_array(const Bytes& data, std::string_view descr, const Shape& shape,
                                 bool is_fortran, Strings& warnings);

}  // namespace shardiff
