#pragma once

#include <algorithm>
#include <string>
#include <variant>

#include "shardiff/backend/backend.hpp"
#include "shardiff/report/bodies.hpp"

namespace shardiff {

inline constexpr int kSchemaVersion = 1;

// What a command found. json.hpp writes and reads it, and everything else sees these types.
// Something that record or verify changed in a run.
struct AdjustedEntry {
  std::string what{};
  std::string detail{};
};

struct Report {
  // monostate means that this process is not rank 0, and prints no report.
  using Body = std::variant<std::monostate, JudgedBody, NotRunBody, NormsBody, ComparedBody,
                            AlgorithmsBody, LogBody, SweepBody, DiffBody, ReplayBody, DoctorBody>;

  std::string command;
  Strings argv;
  Json config;  // settings, as config/settings.hpp has them
  Environment environment;
  std::string problem;
  std::optional<bool> simulated;
  std::vector<FileEntry> files;
  Outcome verdict = Outcome::identical;
  std::optional<int> status;  // an exit status that does not follow from the verdict
  std::vector<CauseEntry> causes;
  Body body;
  std::vector<Missing> missing;
  std::vector<AdjustedEntry> adjusted;
  Strings notes;
  // Of a config's case: its number, and its value on each axis.
  std::optional<Index> number;
  std::optional<Json> point;

  // Null if it is of another kind.
  template <class Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&body);
  }
  [[nodiscard]] bool is_left_to_rank_0() const { return as<std::monostate>() != nullptr; }
  // Those of run, check or compare.
  [[nodiscard]] std::vector<const TensorEntry*> tensors() const;
};

[[nodiscard]] std::string shardiff_version();

// Paths in `config` are made safe to publish.
[[nodiscard]] Report new_report(std::string_view command, Json config,
                                const Environment& environment);
void set_arguments(Report& report, const Strings& arguments);
void add_notes(Report& report, const Strings& notes);

// The value under a key, which is added if it is new.
template <class T>
T& entry_for(Entries<T>& entries, const std::string& key) {
  const auto found = std::ranges::find(entries, key, &Entries<T>::value_type::first);
  return (found == entries.end() ? entries.emplace_back(key, T{}) : *found).second;
}

template <class T>
[[nodiscard]] std::optional<T> value_in(const Entries<T>& entries, std::string_view key) {
  const auto found = std::ranges::find(entries, key, &Entries<T>::value_type::first);
  return found == entries.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace shardiff
