#include "shardiff/numeric/convert.hpp"

#include <cstring>

#include "shardiff/numeric/rounding.hpp"

namespace shardiff {
namespace {

template <class Word>
struct Native {
  using Storage = Word;
  static Word decode(Word word) { return word; }
  static Word encode(float value) { return static_cast<Word>(value); }
};

// Calls `use` with the codec of a storage type.
template <class Use>
void with_float_codec(DType dtype, Use use) {
  switch (dtype) {
    case DType::fp64:
      return use(Native<double>{});
    case DType::fp16:
      return use(Fp16{});
    case DType::bf16:
      return use(Bf16{});
    case DType::e4m3:
      return use(E4m3{});
    case DType::e5m2:
      return use(E5m2{});
    case DType::e4m3fnuz:
      return use(E4m3Fnuz{});
    case DType::e5m2fnuz:
      return use(E5m2Fnuz{});
    case DType::e8m0:
      return use(E8m0{});
    default:
      return use(Native<float>{});
  }
}

template <class Word>
Word load_word(const std::byte* stored, Index i) {
  Word word;
  std::memcpy(&word, stored + (i * Index{sizeof(Word)}), sizeof(Word));
  return word;
}

template <class Real>
void widen_to(DType dtype, const std::byte* __restrict stored, Index count, Real* __restrict out) {
  if (!is_float(dtype)) {
    const Index width = bytes_of(dtype);
    for (Index i = 0; i < count; ++i)
      out[i] = static_cast<Real>(exact_integer(dtype, stored + (i * width)));
    return;
  }
  with_float_codec(dtype, [&]<class Codec>(Codec) {
    for (Index i = 0; i < count; ++i) {
      out[i] = static_cast<Real>(Codec::decode(load_word<typename Codec::Storage>(stored, i)));
    }
  });
}

template <class Real>
void round_in_place(DType dtype, Real* values, Index count) {
  const auto apply = [&]<class Codec>(Codec) {
    for (Index i = 0; i < count; ++i) {
      values[i] = static_cast<Real>(Codec::decode(Codec::encode(static_cast<float>(values[i]))));
    }
  };
  if (dtype == DType::tf32) {
    apply(Tf32{});
  } else if (dtype != DType::fp64) {
    with_float_codec(dtype, apply);
  }
}

}  // namespace

SHARDIFF_VECTORISED void widen(DType dtype, const std::byte* stored, Index count, float* out) {
  widen_to(dtype, stored, count, out);
}

SHARDIFF_VECTORISED void widen(DType dtype, const std::byte* stored, Index count, double* out) {
  widen_to(dtype, stored, count, out);
}

SHARDIFF_VECTORISED void narrow(DType dtype, const float* __restrict values, Index count,
                                std::byte* __restrict out) {
  with_float_codec(dtype, [=]<class Codec>(Codec) {
    for (Index i = 0; i < count; ++i) {
      const auto word = Codec::encode(values[i]);
      std::memcpy(out + (i * Index{sizeof(word)}), &word, sizeof(word));
    }
  });
}

SHARDIFF_VECTORISED void round_all(DType dtype, float* values, Index count) {
  round_in_place(dtype, values, count);
}

SHARDIFF_VECTORISED void round_all(DType dtype, double* values, Index count) {
  round_in_place(dtype, values, count);
}

void cast_all(Cast cast, float* values, Index count) {
  if (cast.ties == Ties::even) {
    round_all(cast.dtype, values, count);
    return;
  }
  const std::uint32_t half = cast.ties == Ties::away ? 0x1000U : 0U;
  for (Index i = 0; i < count; ++i) {
    const auto bits = same_bits<std::uint32_t>(values[i]);
    const bool finite = (bits & 0x7f800000U) != 0x7f800000U;
    values[i] = same_bits<float>(finite ? (bits + half) & ~0x1fffU : bits);
  }
}

long double exact_integer(DType dtype, const std::byte* stored) {
  switch (dtype) {
    case DType::int8:
      return load_word<std::int8_t>(stored, 0);
    case DType::int16:
      return load_word<std::int16_t>(stored, 0);
    case DType::int32:
      return load_word<std::int32_t>(stored, 0);
    case DType::int64:
      return static_cast<long double>(load_word<std::int64_t>(stored, 0));
    case DType::uint16:
      return load_word<std::uint16_t>(stored, 0);
    case DType::uint32:
      return load_word<std::uint32_t>(stored, 0);
    case DType::uint64:
      return static_cast<long double>(load_word<std::uint64_t>(stored, 0));
    default:
      return load_word<std::uint8_t>(stored, 0);
  }
}

}  // namespace shardiff
