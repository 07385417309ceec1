#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

// Stand-ins for NVIDIA's libraries: a pretend H100 whose GEMMs are the simulator's. They check
// their arguments as the headers describe them, and say nothing about real hardware.
namespace stand_in {

// Whether STAND_IN_FAULT, a list with commas, asks for this failure.
bool fault(std::string_view name);

// The host memory behind a device address, or null unless one allocation holds all of it.
// Device addresses cannot be dereferenced, just as real ones cannot.
std::byte* host_memory(const void* device, std::int64_t size);

bool has_context();

// What a GEMM leaves behind, to be noticed at the next wait, as on a GPU.
enum class Ending : std::uint8_t { normal, illegal_address, never };
// Queues a GEMM, which takes 10 microseconds. False if it only repeats the one before, with no
// memory touched in between: those of a timed batch need not be computed.
bool queue_gemm(std::uint64_t identity, Ending ending);

}  // namespace stand_in
