#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

using Strings = std::vector<std::string>;

[[nodiscard]] std::string lower_case(std::string_view text);
[[nodiscard]] std::string_view trimmed(std::string_view text);

// Splits at each separator and trims the parts. Empty text has no parts.
[[nodiscard]] Strings split(std::string_view text, char separator);
[[nodiscard]] std::string joined(const Strings& parts, std::string_view separator);

// Both take the whole text or nothing. Integers may be written as 1e6, 1_000 or 4.0.
[[nodiscard]] std::optional<Index> to_integer(std::string_view text);
[[nodiscard]] std::optional<double> to_real(std::string_view text);

// False for a position outside the text, so that the neighbours of its ends can be asked about.
[[nodiscard]] bool is_alphanumeric_at(std::string_view text, std::size_t at);

// Orders runs of digits by value, so that rank2 comes before rank10.
[[nodiscard]] bool natural_less(std::string_view a, std::string_view b);

// With each number replaced by #, as the layers of a model have in common.
[[nodiscard]] std::string without_numbers(const std::string& name);

// " Did you mean 'x'?" for the known word nearest to a misspelt one, or nothing.
[[nodiscard]] std::string suggestion(std::string_view word, const Strings& known);

// "1 rank", "4 ranks".
[[nodiscard]] std::string counted(Index count, std::string_view noun);
[[nodiscard]] std::string percent(double share);
[[nodiscard]] std::string byte_size(double bytes);

// "a, b and 3 more".
[[nodiscard]] std::string listed(const Strings& names, std::size_t most);

// A pattern may hold * and ?. With no patterns at all, every name is selected.
[[nodiscard]] bool name_matches(const std::string& pattern, const std::string& name);
[[nodiscard]] bool is_selected(const Strings& patterns, const std::string& name);

// Control characters become visible, so that a name cannot drive a terminal or break a line.
[[nodiscard]] std::string printable(std::string_view text);

}  // namespace shardiff
