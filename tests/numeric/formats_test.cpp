#include "../support.hpp"
#include "shardiff/numeric/rounding.hpp"

namespace shardiff {
namespace {

// The value of a non-negative code, straight from the definition of a binary format.
double defined_value(std::uint32_t code, DType dtype) {
  const Format& format = format_of(dtype);
  const auto field = static_cast<int>(code >> format.fraction_bits);
  const double fraction =
      std::ldexp(code & ((1U << format.fraction_bits) - 1), -format.fraction_bits);
  return field == 0 ? std::ldexp(fraction, format.min_exponent)
                    : std::ldexp(1 + fraction, format.min_exponent + field - 1);
}

// Counts the codes that decode wrongly, and the values around each that round wrongly.
template <class Codec>
Index mistakes_in(DType dtype) {
  using Word = typename Codec::Storage;
  constexpr std::uint32_t kSign = Codec::kNan + 1;
  Index wrong = 0;
  for (std::uint32_t code = 0; code < Codec::kOverflow; ++code) {
    const auto value = static_cast<float>(defined_value(code, dtype));
    const auto tie =
        static_cast<float>((defined_value(code, dtype) + defined_value(code + 1, dtype)) / 2);
    const bool right =
        Codec::decode(static_cast<Word>(code)) == value && Codec::encode(value) == code &&
        same_bits<std::uint32_t>(Codec::decode(static_cast<Word>(code | kSign))) ==
            same_bits<std::uint32_t>(-value) &&
        Codec::encode(-value) == (code | kSign) && Codec::encode(tie) == code + (code & 1U) &&
        Codec::encode(std::nextafter(tie, 0.0F)) == code &&
        Codec::encode(std::nextafter(tie, INFINITY)) == code + 1;
    wrong += right ? 0 : 1;
  }
  for (std::uint32_t code = Codec::kOverflow; code <= Codec::kNan; ++code) {
    const bool infinite = code == Codec::kOverflow && dtype != DType::e4m3;
    for (const std::uint32_t word : {code, code | kSign}) {
      const float value = Codec::decode(static_cast<Word>(word));
      const bool right =
          infinite ? std::isinf(value) : std::isnan(value) && std::isnan(Codec::round(value));
      wrong += right ? 0 : 1;
    }
  }
  return wrong + (defined_value(Codec::kOverflow - 1, dtype) == format_of(dtype).largest ? 0 : 1);
}

}  // namespace

TEST_CASE("every bit pattern decodes as defined, and every tie rounds to even") {
  CHECK(mistakes_in<Fp16>(DType::fp16) == 0);
  CHECK(mistakes_in<Bf16>(DType::bf16) == 0);
  CHECK(mistakes_in<Tf32>(DType::tf32) == 0);
  CHECK(mistakes_in<E4m3>(DType::e4m3) == 0);
  CHECK(mistakes_in<E5m2>(DType::e5m2) == 0);
}

TEST_CASE("the vectorised conversions equal the scalar ones on every 16-bit pattern") {
  std::vector<std::uint16_t> words(65536);
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = static_cast<std::uint16_t>(i);
  Floats wide(words.size());
  std::vector<std::uint16_t> back(words.size());
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    widen(dtype, reinterpret_cast<const std::byte*>(words.data()), 65536, wide.data());
    narrow(dtype, wide.data(), 65536, reinterpret_cast<std::byte*>(back.data()));
    Index wrong = 0;
    for (const std::uint16_t word : words) {
      const float plain = dtype == DType::fp16 ? Fp16::decode(word) : Bf16::decode(word);
      const bool right =
          std::isnan(plain) ? std::isnan(wide[word]) : plain == wide[word] && back[word] == word;
      wrong += right ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("overflow gives infinity, or NaN where there is none") {
  CHECK(Fp16::round(65519.0F) == 65504.0F);
  CHECK(std::isinf(Fp16::round(65520.0F)));
  CHECK(std::isnan(E4m3::round(1000.0F)));
}

TEST_CASE("the three tf32 casts differ on a tie") {
  Floats values(3, 1 + 0x1p-11F);
  cast_all({DType::tf32, Ties::even}, values.data(), 1);
  cast_all({DType::tf32, Ties::away}, &values[1], 1);
  cast_all({DType::tf32, Ties::truncate}, &values[2], 1);
  CHECK(values == Floats{1, 1 + 0x1p-10F, 1});
}

TEST_CASE("dtypes take PyTorch's spellings and promote as PyTorch does") {
  CHECK(parse_dtype("torch.bfloat16") == DType::bf16);
  CHECK(parse_dtype(" FP16 ") == DType::fp16);
  CHECK(refuses([] { std::ignore = parse_dtype("fp17"); }, "unknown dtype 'fp17'"));
  CHECK(promote(DType::fp16, DType::bf16) == DType::fp32);
  CHECK(promote(DType::int64, DType::fp16) == DType::fp16);
}

}  // namespace shardiff
