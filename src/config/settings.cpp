#include "shardiff/config/settings.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "shardiff/config/values.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr std::array<std::string_view, 2> kSidePrefixes{"unsharded.", "sharded."};

void set_option(const AnyOption& option, const Json& settings, const std::string& key, RunSide side,
                Case& config) {
  const auto found = settings.find(key);
  if (found == settings.end() || found->is_null()) return;
  try {
    config.set_value(option, side, option.parse(setting_text(*found)));
    const Json value = option.json(config.value_of(option, side));
    if (value.is_number() && value < option.limits.least)
      throw InputError("it must be at least {}, not {}", option.limits.least, setting_text(value));
    if (value.is_number() && value > option.limits.most)
      throw InputError("the limit is {}, and {} is more", option.limits.most, setting_text(value));
  } catch (const InputError& error) {
    const bool meant_axis = found->is_array() && !option.is_list;
    throw InputError("--{}: {}{}", key, error.what(),
                     meant_axis ? " (to run several values, put the list under \"axes\")" : "");
  }
}

Strings list_keys(const Options& options) {
  Strings keys;
  for (const AnyOption* option : options) {
    keys.emplace_back(option->key);
    if (!option->per_side()) continue;
    for (const auto prefix : kSidePrefixes) keys.push_back(std::string(prefix).append(option->key));
  }
  return keys;
}

void add_setting(Json& settings, const std::string& typed_key, const Json& value,
                 const Strings& known) {
  std::string key = lower_case(trimmed(typed_key));
  std::ranges::replace(key, '_', '-');
  if (key.starts_with("--")) key.erase(0, 2);
  if (value.is_object() && (key == "unsharded" || key == "sharded")) {
    for (const auto& [inner, item] : value.items())
      add_setting(settings, fmt::format("{}.{}", key, inner), item, known);
    return;
  }
  if (std::ranges::count(known, key) == 0) {
    throw InputError("unknown key '{}'.{} shardiff run --help lists the keys", typed_key,
                     suggestion(key, known));
  }
  if (settings.contains(key)) throw InputError("the key '{}' is given twice: remove one", key);
  settings[key] = value;
}

}  // namespace

Options merged(const std::vector<Options>& lists) {
  Options all;
  for (const AnyOption* option : lists | std::views::join) {
    if (std::ranges::count(all, option) == 0) all.push_back(option);
  }
  return all;
}

Json normalise_settings(const Options& options, const Json& object, const Strings& other_keys) {
  if (!object.is_object())
    throw InputError("settings must be a JSON object, not {}", object.type_name());
  Json settings = Json::object();
  Strings known = other_keys;
  std::ranges::move(list_keys(options), std::back_inserter(known));
  for (const auto& [key, value] : object.items()) add_setting(settings, key, value, known);
  return settings;
}

Json overlaid(Json settings, const Json& overrides) {
  for (const auto& item : overrides.items()) {
    for (const auto prefix : kSidePrefixes) settings.erase(std::string(prefix) + item.key());
  }
  settings.update(overrides);
  return settings;
}

Case parse_case(const Options& options, const Json& settings) {
  Case config;
  for (const auto& item : settings.items()) {
    const AnyOption* option = find_option(options, item.key());
    if (option == nullptr) continue;
    for (const RunSide side : kRunSides) {
      const std::string key(option->key);
      set_option(*option, settings, key, side, config);
      if (option->per_side())
        set_option(*option, settings, word_for(side) + '.' + key, side, config);
    }
  }
  return config;
}

Json settings_of(const Options& options, const Case& config) {
  Json settings = Json::object();
  for (const AnyOption* option : options) {
    const auto on = [&](RunSide side) { return option->json(config.value_of(*option, side)); };
    const auto put = [&](std::string_view prefix, Json value) {
      if (!value.is_null()) settings[std::string(prefix).append(option->key)] = std::move(value);
    };
    if (!option->per_side() || on(RunSide::unsharded) == on(RunSide::sharded)) {
      put("", on(RunSide::sharded));
    } else {
      put(kSidePrefixes[0], on(RunSide::unsharded));
      put(kSidePrefixes[1], on(RunSide::sharded));
    }
  }
  return settings;
}

const AnyOption* find_option(const Options& options, std::string_view key) {
  const auto found = std::ranges::find(options, key.substr(key.find('.') + 1), &AnyOption::key);
  return found == options.end() ? nullptr : *found;
}

Strings flags_of(const Options& options, const Json& settings) {
  Strings words;
  for (const auto& [key, value] : settings.items()) {
    const AnyOption* option = find_option(options, key);
    // An option with no topic is the command's operand.
    if (option ? option->topic == Topic::none || value == option->json(option->fallback)
               : value.is_null())
      continue;
    if (value.is_boolean()) {
      words.push_back(fmt::format("--{}{}", key, value.get<bool>() ? "" : "=false"));
    } else {
      words.push_back("--" + key);
      words.push_back(setting_text(value));
    }
  }
  return words;
}

}  // namespace shardiff
