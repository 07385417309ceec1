#pragma once

#include <optional>
#include <tuple>
#include <type_traits>

#include "shardiff/backend/backend.hpp"

// What passes between shardiff and its worker. Both are one binary, so plain data goes as bytes.
namespace shardiff {

// Each is answered by a Reply, and then by the values named here or by an error's message.
enum class Request : std::uint8_t {
  open,       // device, LibraryPaths -> Environment
  gemm,       // Gemm -> GemmResult
  load,       // bench number, Gemm
  unload,     // bench number
  enumerate,  // bench number, exhaustive -> Candidates
  attempt,    // bench number, Algorithm, timed -> Attempt
  result,     // bench number -> Tensor
};
enum class Reply : std::uint8_t { done, bad_input, out_of_memory, unsupported, failed };

// A struct's members. The bindings stop compiling when one is added, so none can be forgotten.
template <class T>
auto members_of(T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, Gemm>) {
    auto& [pass, a, b, out, options, bias, addend] = value;
    return std::tie(pass, a, b, out, options, bias, addend);
  } else if constexpr (std::is_same_v<Plain, GemmOptions>) {
    auto& [schedule, algo, tf32, reduced, split_k, cublaslt, sm_count] = value;
    return std::tie(schedule, algo, tf32, reduced, split_k, cublaslt, sm_count);
  } else if constexpr (std::is_same_v<Plain, Algorithm>) {
    auto& [name, narrow_partials, splits, opaque] = value;
    return std::tie(name, narrow_partials, splits, opaque);
  } else if constexpr (std::is_same_v<Plain, Candidates>) {
    auto& [algorithms, default_choice, heuristic_choice, cut_off] = value;
    return std::tie(algorithms, default_choice, heuristic_choice, cut_off);
  } else if constexpr (std::is_same_v<Plain, Attempt>) {
    auto& [end, reason, ran_as, fingerprint, microseconds, problems] = value;
    return std::tie(end, reason, ran_as, fingerprint, microseconds, problems);
  } else if constexpr (std::is_same_v<Plain, LibraryPaths>) {
    auto& [cublas, nccl, python, classic_workspace, lt_workspace] = value;
    return std::tie(cublas, nccl, python, classic_workspace, lt_workspace);
  } else {
    auto& [first, second] = value;
    return std::tie(first, second);
  }
}

// One end of a socket. It throws Closed if the other end has gone.
class Channel {
 public:
  struct Closed : std::exception {};
  explicit Channel(int socket) : socket_(socket) {}

  // Whether something arrives, or the other end closes, within that time.
  [[nodiscard]] bool ready_within(double seconds) const;

  void send(const Tensor& tensor) const;
  template <class T>
  void send(const T& value) const {
    if constexpr (std::is_trivially_copyable_v<T>) {
      write_bytes(&value, sizeof(value));
    } else if constexpr (requires { value.has_value(); }) {
      send(value.has_value());
      if (value) send(*value);
    } else if constexpr (requires { value.size(); }) {
      send(value.size());
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        write_bytes(value.data(), value.size() * sizeof(typename T::value_type));
      } else {
        for (const auto& item : value) send(item);
      }
    } else {
      std::apply([this](const auto&... member) { (this->send(member), ...); }, members_of(value));
    }
  }

  template <class T>
  [[nodiscard]] T receive() const {
    T value{};
    fill(value);
    return value;
  }

 private:
  void fill(Tensor& tensor) const;
  template <class T>
  void fill(T& value) const {
    if constexpr (std::is_trivially_copyable_v<T>) {
      read_bytes(&value, sizeof(value));
    } else if constexpr (requires { value.has_value(); }) {
      if (receive<bool>()) fill(value.emplace());
    } else if constexpr (requires { value.size(); }) {
      value.resize(receive<std::size_t>());
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        read_bytes(value.data(), value.size() * sizeof(typename T::value_type));
      } else {
        for (auto& item : value) fill(item);
      }
    } else {
      std::apply([this](auto&... member) { (this->fill(member), ...); }, members_of(value));
    }
  }

  void write_bytes(const void* data, std::size_t size) const;
  void read_bytes(void* data, std::size_t size) const;

  int socket_;
};

}  // namespace shardiff
