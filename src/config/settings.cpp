#include "shardiff/config/settings.hpp"

#include <algorithm>
#include <array>

#include "shardiff/config/options.hpp"
#include "shardiff/config/values.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr std::array<std::string_view, 2> kSidePrefixes{"unsharded.", "sharded."};

void set_field(const Field& field, const Json& settings, const std::string& key) {
  const auto found = settings.find(key);
  if (found == settings.end() || found->is_null()) return;
  try {
    field.parse(setting_text(*found), field.target);
    const Json value = field.json(field.target);
    if (value.is_number() && value < field.limits.least)
      throw InputError("it must be at least {}, not {}", field.limits.least, setting_text(value));
    if (value.is_number() && value > field.limits.most)
      throw InputError("the limit is {}, and {} is more", field.limits.most, setting_text(value));
  } catch (const InputError& error) {
    const bool meant_axis = found->is_array() && key != "parameters" && key != "allow";
    throw InputError("--{}: {}{}", key, error.what(),
                     meant_axis ? " (to run several values, put the list under \"axes\")" : "");
  }
}

Strings list_keys() {
  Strings keys;
  for (const auto& option : option_list()) {
    keys.push_back(option.key);
    if (!option.per_side) continue;
    for (const auto prefix : kSidePrefixes) keys.push_back(std::string(prefix) + option.key);
  }
  return keys;
}

void add_setting(Json& settings, const std::string& typed_key, const Json& value,
                 const Strings& other_keys) {
  static const Strings known = list_keys();
  std::string key = lower_case(trimmed(typed_key));
  std::ranges::replace(key, '_', '-');
  if (key.starts_with("--")) key.erase(0, 2);
  if (value.is_object() && (key == "unsharded" || key == "sharded")) {
    for (const auto& [inner, item] : value.items())
      add_setting(settings, fmt::format("{}.{}", key, inner), item, {});
    return;
  }
  if (std::ranges::count(known, key) + std::ranges::count(other_keys, key) == 0) {
    Strings all = other_keys;
    all.insert(all.end(), known.begin(), known.end());
    throw InputError("unknown key '{}'.{} shardiff run --help lists the keys", typed_key,
                     suggestion(key, all));
  }
  if (settings.contains(key)) throw InputError("the key '{}' is given twice: remove one", key);
  settings[key] = value;
}

}  // namespace

Json normalise_settings(const Json& object, const Strings& other_keys) {
  if (!object.is_object())
    throw InputError("settings must be a JSON object, not {}", object.type_name());
  Json settings = Json::object();
  for (const auto& [key, value] : object.items()) add_setting(settings, key, value, other_keys);
  return settings;
}

Json overlaid(Json settings, const Json& overrides) {
  for (const auto& item : overrides.items()) {
    for (const auto prefix : kSidePrefixes) settings.erase(std::string(prefix) + item.key());
  }
  settings.update(overrides);
  return settings;
}

Case parse_case(const Json& settings) {
  Case config;
  for (const auto& field : case_fields(config)) set_field(field, settings, std::string(field.key));
  for (const auto prefix : kSidePrefixes) {
    for (const auto& field :
         kernel_fields(prefix == "sharded." ? config.sharded : config.unsharded)) {
      set_field(field, settings, std::string(field.key));
      set_field(field, settings, std::string(prefix).append(field.key));
    }
  }
  config.op = lower_case(config.op);
  std::ranges::replace(config.op, '_', '-');
  config.backend = lower_case(config.backend);
  if (config.judge.rtol.has_value() != config.judge.atol.has_value()) {
    throw InputError("give both --rtol and --atol or neither, as assert_close requires");
  }
  return config;
}

Json settings_of(const Case& config) {
  Case copy = config;
  Json settings = Json::object();
  const auto put = [&](std::string_view prefix, const Field& field) {
    if (Json value = field.json(field.target); !value.is_null()) {
      settings[std::string(prefix).append(field.key)] = std::move(value);
    }
  };
  for (const auto& field : case_fields(copy)) put("", field);
  const auto unsharded = kernel_fields(copy.unsharded);
  const auto sharded = kernel_fields(copy.sharded);
  for (std::size_t i = 0; i < sharded.size(); ++i) {
    if (unsharded[i].json(unsharded[i].target) == sharded[i].json(sharded[i].target)) {
      put("", sharded[i]);
    } else {
      put(kSidePrefixes[0], unsharded[i]);
      put(kSidePrefixes[1], sharded[i]);
    }
  }
  return settings;
}

Json typed_settings(const Json& settings) {
  const Json all = settings_of(parse_case(settings));
  Json typed = Json::object();
  for (const auto& [key, value] : settings.items()) typed[key] = all.value(key, value);
  return typed;
}

Strings flags_of(const Json& settings) {
  static const Json defaults = settings_of(Case{});
  Strings words;
  for (const auto& [key, value] : settings.items()) {
    const std::string plain_key = key.substr(key.find('.') + 1);
    if (key == "op" || value == defaults.value(plain_key, Json())) continue;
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
