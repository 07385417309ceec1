#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/judge/judgement.hpp"

// The parts that several kinds of report have. docs/report.schema.json says what each field means.
namespace shardiff {

// The verdict of any command. The first eight are those of a sweep's cases, from best to worst.
enum class Outcome : std::uint8_t {
  unsupported,
  identical,
  rounding,
  inconclusive,
  precision_loss,
  overflow,
  defect,
  error,
  close,
  different,
  same,
  changed,
  incomplete,
  listed,
  ok,
  failed
};
template <>
inline Strings spellings<Outcome>() {
  return {"unsupported", "identical", "rounding", "inconclusive", "precision-loss", "overflow",
          "defect",      "error",     "close",    "different",    "same",           "changed",
          "incomplete",  "listed",    "ok",       "failed"};
}

// A JSON object whose keys are data, in their order.
template <class T>
using Entries = std::vector<std::pair<std::string, T>>;

struct CauseEntry {
  std::string name{};
  Outcome verdict{};
  std::string basis{};
  std::string evidence{};
  std::map<std::string, double> fit{};
  std::string remedy{};
  std::string tensor{};
  Strings tensors{};
  std::string side{};
  std::string layer{};
  bool allowed = false;
};

struct HashEntry {
  std::string unsharded{};
  std::string sharded{};
  std::string expected{};  // compare has these names for them too
  std::string actual{};
};

struct UlpBucket {
  std::uint64_t up_to = 0;
  Index count = 0;
};

struct BitwiseEntry {
  Index different = 0;
  std::optional<Shape> first_at{};
  double max_abs = 0;
  std::uint64_t max_ulps = 0;
  std::vector<UlpBucket> ulp_histogram{};
};

struct ToleranceEntry {
  double rtol = 0;
  double atol = 0;
  Index mismatched = 0;
  std::optional<double> max_abs{};
  std::optional<Shape> max_abs_at{};
  std::optional<double> max_rel{};
  std::optional<Shape> max_rel_at{};
};

// One digit a cell, from 0 for equal to 9 for the largest, and x for NaN or infinity.
struct MapEntry {
  Strings cells{};
  double largest = 0;
  std::vector<Index> row_cuts{};
  std::vector<Index> column_cuts{};
};

// If the tensor could not be compared, `layout` and the fields below it are empty.
struct TensorEntry {
  std::string name{};
  std::string dtype{};
  Shape shape{};
  Outcome verdict{};
  std::string layout{};
  std::optional<HashEntry> hash{};
  std::optional<BitwiseEntry> bitwise{};
  std::optional<ToleranceEntry> tolerance{};
  std::optional<MapEntry> map{};
};

struct LocationEntry {
  Index elements = 0;
  std::vector<Index> ranks{};
  std::vector<std::array<Index, 2>> rows{};  // the first and last of each run
  std::vector<std::array<Index, 2>> columns{};
  std::string text{};
  bool observed = false;
};

struct ComparedEntry : TensorEntry {
  std::string actual_dtype{};
  std::string problem{};
  std::string actual_name{};
  std::optional<LocationEntry> location{};
};

struct PowerEntry {
  double shard = 0;
  double row = 0;
  double element = 0;
};

struct SigmasEntry {
  double rms_sigmas = 0;
  double max_sigmas = 0;
};

struct ErrorEntry {
  double rms_sigmas = 0;
  double max_sigmas = 0;
  std::optional<Shape> max_at{};
  double slope = 0;
  double detects = 0;
  std::optional<PowerEntry> detects_in{};
  Index judged = 0;
  bool proven = false;
  std::optional<SigmasEntry> strict{};
  std::optional<LocationEntry> location{};
};

struct SideErrors {
  std::optional<ErrorEntry> unsharded{};
  std::optional<ErrorEntry> sharded{};
};

struct JudgedEntry : TensorEntry {
  std::string sharded_dtype{};
  std::string role{};  // result or operand
  std::optional<std::string> layer{};
  bool inherited = false;
  SideErrors error{};
  std::optional<Suggestion> suggested{};
};

struct GemmEntry {
  std::string pass{};
  std::string side{};
  Index m = 0;
  Index n = 0;
  Index k = 0;
  std::string chosen{};
  std::string layer{};
  bool narrow_partials = false;
};

struct FileEntry {
  std::string path{};
  std::string hash{};
};

}  // namespace shardiff
