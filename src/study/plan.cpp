#include "shardiff/study/plan.hpp"

#include <algorithm>
#include <filesystem>

#include "models.hpp"
#include "shardiff/config/values.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

constexpr const char* kModelKey = "model";

// As normalise_settings, but lets the name of a model through.
Json plan_settings(const Json& object, Strings other_keys = {}) {
  other_keys.emplace_back(kModelKey);
  Json settings = normalise_settings(all_options(), object, other_keys);
  // A sweep's folder records these keys in order, with the model last.
  if (const Json model = settings.value(kModelKey, Json()); settings.erase(kModelKey) > 0)
    settings[kModelKey] = model;
  // Configs are passed around, and running one should not run or load what it names.
  for (const char* key : kLibraryKeys) {
    if (settings.contains(key))
      throw InputError("a config cannot name programs or libraries: give --{} on the command line",
                       key);
  }
  return settings;
}

Index range_bound(const Json& spec, const char* name, Index fallback) {
  Index bound = fallback;
  if (spec.contains(name)) parse_value(setting_text(spec[name]), bound);
  if (bound < 0 || bound > Index{1} << 50) throw InputError("'{}' must be from 0 to 2^50", name);
  return bound;
}

}  // namespace

Json Plan::Axis::value(Index position) const {
  return values.is_null() ? Json(from + (position * step))
                          : values[static_cast<std::size_t>(position)];
}

Plan::Axis Plan::parse_axis(const std::string& key, const Json& spec) {
  Axis axis;
  axis.key = plan_settings({{key, nullptr}}).begin().key();
  try {
    if (spec.is_object()) {
      for (const auto& item : spec.items())
        std::ignore = choose_word(item.key(), {"from", "to", "step", "times"});
      if (!spec.contains("to")) throw InputError("a range needs 'to'");
      const Index last = range_bound(spec, "to", 0);
      axis.from = range_bound(spec, "from", 0);
      axis.step = range_bound(spec, "step", 1);
      if (axis.step == 0 || axis.from > last)
        throw InputError("a range needs from <= to and step > 0");
      axis.count = ((last - axis.from) / axis.step) + 1;
      if (!spec.contains("times")) return axis;
      const Index factor = range_bound(spec, "times", 0);
      if (factor < 2 || factor > 1024 || axis.from == 0)
        throw InputError("'times' must be from 2 to 1024, with from > 0");
      for (Index value = axis.from; value <= last; value *= factor) axis.values.push_back(value);
    } else {
      axis.values = spec.is_array() ? spec : Json::array({spec});
    }
    axis.count = std::ssize(axis.values);
    if (axis.count == 0) throw InputError("it has no values");
  } catch (const InputError& error) {
    throw InputError("axis '{}': {}", key, error.what());
  }
  return axis;
}

Plan::Plan(const Json& file, Json flags, std::string folder)
    : folder_(std::move(folder)), flags_(std::move(flags)) {
  if (!file.is_object())
    throw InputError("a config must be a JSON object, not {}", file.type_name());
  const Strings own_keys{"cases", "axes", "description", "$schema"};
  base_ = plan_settings(file, own_keys);
  const Json cases = base_.value("cases", Json::array({Json::object()}));
  const Json axes = base_.value("axes", Json::object());
  if (!cases.is_array() || cases.empty())
    throw InputError("'cases' must be a list of one or more objects");
  if (!axes.is_object())
    throw InputError("'axes' must be an object, such as {{\"ranks\": [2, 4]}}");
  for (const auto& key : own_keys) base_.erase(key);
  for (const auto& entry : cases) cases_.push_back(plan_settings(entry));
  auto total = static_cast<double>(cases_.size());
  for (const auto& [key, spec] : axes.items()) {
    Axis axis = parse_axis(key, spec);
    if (flags_.contains(axis.key)) continue;
    if (std::ranges::count(axes_, axis.key, &Axis::key) > 0)
      throw InputError("the axis '{}' is given twice: remove one", axis.key);
    total *= static_cast<double>(axis.count);
    axes_.push_back(std::move(axis));
  }
  if (total > kMaxCases) {
    throw InputError("this config has {:.0f} cases; the limit is {}: shorten an axis", total,
                     kMaxCases);
  }
  size_ = static_cast<Index>(total);
}

Json Plan::point(Index number) const {
  Json point = Json::object();
  if (cases_.size() > 1) {
    const Index entry = number / points();
    point["case"] = cases_[entry].value("label", Json(fmt::format("case {}", entry + 1)));
  }
  Index stride = points();
  for (const auto& axis : axes_) {
    stride /= axis.count;
    point[axis.key] = axis.value(number / stride % axis.count);
  }
  return point;
}

Json Plan::settings(Index number) const {
  Json on_axes = point(number);
  on_axes.erase("case");
  Json from_file = overlaid(overlaid(base_, cases_[number / points()]), on_axes);
  if (from_file.value("inputs", Json()).is_string())
    from_file["inputs"] =
        (std::filesystem::path(folder_) / plain_text(from_file["inputs"])).string();
  Json settings = overlaid(from_file, flags_);
  if (!settings.contains(kModelKey)) return settings;
  const Json sizes =
      model_sizes(plain_text(settings[kModelKey]), plain_text(settings.value("op", Json(""))));
  settings.erase(kModelKey);
  return overlaid(sizes, settings);
}

Json Plan::description() const {
  Json axes = Json::object();
  for (const auto& axis : axes_) {
    const Json range = {{"from", axis.from},
                        {"to", axis.from + ((axis.count - 1) * axis.step)},
                        {"step", axis.step}};
    axes[axis.key] = axis.values.is_null() ? range : axis.values;
  }
  return {{"base", base_}, {"cases", cases_}, {"axes", axes}, {"flags", flags_}};
}

}  // namespace shardiff
