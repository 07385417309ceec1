#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace shardiff {

// An error for the user: one line that names the cause and, where there is one, the fix.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// Bad usage or input: exit status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

// Too little memory: exit status 2. It says nothing about a case, so no search may pass over it.
class MemoryError : public Error {
 public:
  using Error::Error;
};

// A backend that is missing or failed: exit status 3.
class BackendError : public Error {
 public:
  using Error::Error;
};

// A working backend that cannot run this case, such as bf16 on a V100.
class Unsupported : public BackendError {
 public:
  using BackendError::BackendError;
};

// A process that worked for this one died or hung. Another can take its place.
class WorkerLost : public BackendError {
 public:
  using BackendError::BackendError;
};

}  // namespace shardiff
