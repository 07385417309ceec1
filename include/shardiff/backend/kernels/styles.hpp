#pragma once

#include <cstdint>

// The choices that device code sees too.
namespace shardiff {

enum class NormStyle : std::uint8_t { torch, apex, llama };
enum class NormType : std::uint8_t { one, two, infinity };

}  // namespace shardiff
