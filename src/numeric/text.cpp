#include "shardiff/numeric/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstring>
#include <numeric>

namespace shardiff {
namespace {

template <class Number>
std::optional<Number> whole_number(std::string_view text) {
  std::string digits(trimmed(text));
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  Number value{};
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  if (error != std::errc{} || end != last) return std::nullopt;
  return value;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

Strings split(std::string_view text, char separator) {
  Strings parts;
  if (trimmed(text).empty()) return parts;
  for (std::size_t begin = 0; begin <= text.size();) {
    const auto end = std::min(text.find(separator, begin), text.size());
    parts.emplace_back(trimmed(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  return parts;
}

std::string joined(const Strings& parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

std::optional<double> to_real(std::string_view text) { return whole_number<double>(text); }

std::optional<Index> to_integer(std::string_view text) {
  if (const auto exact = whole_number<Index>(text)) return exact;
  const auto real = to_real(text);
  if (!real || *real != std::floor(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<Index>(*real);
}

bool natural_less(std::string_view a, std::string_view b) {
  return strverscmp(std::string(a).c_str(), std::string(b).c_str()) < 0;
}

std::string suggestion(std::string_view word, const Strings& known) {
  std::size_t best = (word.size() / 3) + 2;
  std::string result;
  for (const auto& candidate : known) {
    if (word.size() >= candidate.size() + best) continue;  // too long to be near, and slow to try
    if (const auto distance = edit_distance(word, candidate); distance < best) {
      best = distance;
      result = fmt::format(" Did you mean '{}'?", candidate);
    }
  }
  return result;
}

std::string counted(Index count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string percent(double share) {
  const double value = 100 * share;
  if (std::abs(value) >= 1e5) return fmt::format("{:.3g}%", value);
  if (std::abs(value) >= 1000) return fmt::format("{:.0f}%", value);
  return std::abs(value) >= 1 ? fmt::format("{:.1f}%", value) : fmt::format("{:.2g}%", value);
}

std::string byte_size(double bytes) {
  if (bytes >= 1e12) return fmt::format("{:.3g} TB", bytes / 1e12);
  return bytes >= 1e9 ? fmt::format("{:.3g} GB", bytes / 1e9)
                      : fmt::format("{:.3g} MB", bytes / 1e6);
}

std::string listed(const Strings& names, std::size_t most) {
  if (names.size() <= most) return joined(names, ", ");
  return fmt::format("{} and {} more",
                     joined({names.begin(), names.begin() + static_cast<Index>(most)}, ", "),
                     names.size() - most);
}

bool name_matches(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_selected(const Strings& patterns, const std::string& name) {
  return patterns.empty() || std::ranges::any_of(patterns, [&](const auto& pattern) {
           return name_matches(pattern, name);
         });
}

namespace {

// The code point of a character that reorders or breaks a line, if the text begins with one.
std::optional<unsigned> direction_control(std::string_view text) {
  if (text.starts_with("\xd8\x9c")) return 0x61c;
  if (text.size() < 3 || text[0] != '\xe2') return std::nullopt;
  const unsigned code = 0x2000U | ((static_cast<unsigned char>(text[1]) & 0x3fU) << 6U) |
                        (static_cast<unsigned char>(text[2]) & 0x3fU);
  const bool is_control = code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
                          (code >= 0x2066 && code <= 0x2069);
  return is_control ? std::optional(code) : std::nullopt;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (const auto code = direction_control(text.substr(i))) {
      result += fmt::format("\\u{:04x}", *code);
      i += *code < 0x800 ? 1 : 2;
      continue;
    }
    auto byte = static_cast<unsigned char>(text[i]);
    const bool c1_control =
        byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    if (c1_control) byte = static_cast<unsigned char>(text[++i]);
    result += c1_control || byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte)
                                                        : std::string(1, text[i]);
  }
  return result;
}

bool is_alphanumeric_at(std::string_view text, std::size_t at) {
  return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
}

std::string without_numbers(const std::string& name) {
  std::string pattern;
  for (const char c : name) {
    if (std::isdigit(static_cast<unsigned char>(c)) == 0) {
      pattern += c;
    } else if (!pattern.ends_with('#')) {
      pattern += '#';
    }
  }
  return pattern;
}

}  // namespace shardiff
