// Pairs the parts of two folders, and accounts for each that cannot be compared.
#include <algorithm>
#include <ranges>

#include "contents.hpp"
#include "shardiff/judge/compare.hpp"

namespace shardiff {
namespace {

using SavedParts = std::map<std::string, SavedPart>;

std::string name_in_part(const std::string& part, const std::string& name) {
  return name == kUnknownTensors ? name : part + name;
}

template <class Map>
Map with_prefix(const std::string& part, const Map& map) {
  Map renamed;
  for (const auto& [name, value] : map) renamed[name_in_part(part, name)] = value;
  return renamed;
}

Checkpoint under_name(const std::string& part, const Checkpoint& checkpoint) {
  const TensorFile& file = checkpoint.file;
  Checkpoint named{{.tensors = with_prefix(part, file.tensors),
                    .storage = with_prefix(part, file.storage),
                    .unsupported = with_prefix(part, file.unsupported),
                    .unreached = with_prefix(part, file.unreached),
                    .numbers = with_prefix(part, file.numbers)},
                   checkpoint.format,
                   checkpoint.ties_weights,
                   {},
                   checkpoint.may_hold_state,
                   with_prefix(part, checkpoint.odd_replicas)};
  for (const auto& name : checkpoint.optimizer_state)
    named.optimizer_state.insert(name_in_part(part, name));
  return named;
}

void rename_part(SavedParts& parts, const std::string& from, const std::string& to) {
  for (auto& entry : parts) {
    if (entry.second.copy_of == from) entry.second.copy_of = to;
  }
  auto node = parts.extract(from);
  node.key() = to;
  parts.insert(std::move(node));
}

Strings names_of_parts(const SavedParts& parts) {
  const auto names = parts | std::views::keys;
  return {names.begin(), names.end()};
}

// last.ckpt alone is its folder's main part, and beside another checkpoint it is "last/".
void name_like_same_files(SavedParts& parts, const SavedParts& others) {
  std::map<Strings, std::string> by_files;
  for (const auto& [name, part] : others) by_files[part.files] = name;
  for (const auto& name : names_of_parts(parts)) {
    const auto same = by_files.find(parts.at(name).files);
    if (same == by_files.end() || parts.contains(same->second)) continue;
    // The weights that load are compared with those that load, and not with a copy beside them.
    if (!others.contains(name) || !others.at(same->second).copy_of)
      rename_part(parts, name, same->second);
  }
}

// A folder whose only model lies further down, as in a Lightning run, stands for that model's.
void promote_lone_model(SavedParts& parts, const SavedParts& others) {
  Strings models;
  for (const auto& [name, part] : parts) {
    if (part.problem.empty() && !part.is_state && !part.copy_of) models.push_back(name);
  }
  if (parts.contains("") || models.size() != 1 || others.contains(models.front())) return;
  for (const auto& name : names_of_parts(parts)) {
    if (name.starts_with(models.front()) && !parts.contains(name.substr(models.front().size())))
      rename_part(parts, name, name.substr(models.front().size()));
  }
}

// A .bin file also has tied weights, and integer buffers, that a safetensors file leaves out.
bool has_weights_of(const TensorMap& holder, const Checkpoint& source) {
  const ContentIndex index(holder, source.file.tensors);
  return std::ranges::all_of(source.file.tensors, [&](const auto& entry) {
    const auto& [name, tensor] = entry;
    const auto same = holder.find(name);
    if (same != holder.end()) return same_after_cast(same->second, tensor);
    return !is_float(tensor.dtype()) || source.optimizer_state.contains(name) ||
           !index.find(tensor).empty();
  });
}

bool has_same_weights(const Checkpoint& copy, const Checkpoint& original) {
  Checkpoint rest{{.tensors = original.file.tensors}, "", false, original.optimizer_state};
  std::erase_if(rest.file.tensors,
                [&](const auto& entry) { return copy.file.tensors.contains(entry.first); });
  return copy.file.unreached.empty() && copy.file.unsupported.empty() &&
         has_weights_of(original.file.tensors, copy) && has_weights_of(copy.file.tensors, rest);
}

std::string how_to_exclude(const std::string& part) {
  return part.empty() ? "give each side's file in place of its folder"
                      : fmt::format("leave it out with --exclude '{}*'", part);
}

bool has_same_bytes(const SavedPart& a, const SavedPart& b) {
  const auto texts = std::views::values | std::views::transform(&Bytes::text);
  const auto& sources = a.checkpoint.sources;
  const bool has_all_files = std::ranges::all_of(a.files, [&](const std::string& file) {
    return sources.contains(file.substr(file.rfind('/') + 1));
  });
  return has_all_files && std::ranges::equal(sources | texts, b.checkpoint.sources | texts);
}

template <class Item>
void append_all(std::vector<Item>& to, std::vector<Item>& more) {
  std::ranges::move(more, std::back_inserter(to));
}

std::string some_contents(const SavedParts& parts) {
  Strings names;
  for (const auto& [name, part] : parts) {
    if (!name.empty()) names.push_back(part.files.front());
    for (const auto& entry : name.empty() ? part.checkpoint.file.tensors : TensorMap{})
      names.push_back(entry.first);
  }
  return names.empty() ? "none" : listed(names, 3);
}

class PartComparer {
 public:
  PartComparer(const SavedModel& expected, const std::vector<SavedModel>& actual,
               const CompareOptions& options)
      : sides_{expected.parts, actual.front().parts}, actual_(actual), options_(options) {
    for (const std::size_t side : {0U, 1U}) {
      if (!options.main_only) name_like_same_files(sides_[side], sides_[1 - side]);
    }
    const SavedParts unpromoted = sides_[0];
    promote_lone_model(sides_[0], sides_[1]);
    promote_lone_model(sides_[1], unpromoted);
    for (SavedParts& parts : sides_)
      std::erase_if(parts,
                    [&](const auto& part) { return options.main_only && !part.first.empty(); });
  }

  Comparison run() && {
    if (!options_.names.empty() && (!sides_[0].contains("") || !sides_[1].contains("")))
      throw InputError("--name pairs the tensors of one model. Give that model's file or folder");
    for (const auto& [name, part] : sides_[0]) {
      if (const auto other = sides_[1].find(name); other != sides_[1].end())
        compare_pair(name, part, other->second);
    }
    if (total_.tensors.empty() && total_.missing.empty()) refuse();
    for (const std::size_t side : {0U, 1U}) add_unpaired(side);
    if (!total_.missing.empty()) total_.verdict = std::max(total_.verdict, Closeness::inconclusive);
    return std::move(total_);
  }

 private:
  [[noreturn]] void refuse() const {
    const bool has_one_model = sides_[0].contains("") && sides_[1].contains("");
    throw InputError(
        "no tensor is on both sides{}: the expected side has {}, and the actual {}. {}",
        options_.only.empty() ? "" : " and matches --only", some_contents(sides_[0]),
        some_contents(sides_[1]),
        has_one_model ? "--name EXPECTED=ACTUAL pairs other names"
                      : "Give one model's file or folder on each side. If the files "
                        "are ranks, give them as files after the expected side");
  }

  // Nothing is known of the names in a part that cannot be read, but how they begin.
  [[nodiscard]] bool is_wanted(const std::string& name, const SavedPart& part) const {
    const TensorFile file = under_name(name, part.checkpoint).file;
    const auto has_wanted = [&](const auto& map) {
      return std::ranges::any_of(map, [&](const auto& each) { return options_.wants(each.first); });
    };
    if (!name.empty() && options_.excludes(name)) return false;
    if (part.problem.empty() && !file.unreached.contains(kUnknownTensors))
      return has_wanted(file.tensors) || has_wanted(file.unreached) || has_wanted(file.unsupported);
    const auto may_match = [&](const std::string& pattern) {
      const std::string start = pattern.substr(0, pattern.find_first_of("*?["));
      return name.starts_with(start) || start.starts_with(name);
    };
    return options_.only.empty() || std::ranges::any_of(options_.only, may_match);
  }

  void compare_pair(const std::string& name, const SavedPart& own, const SavedPart& other) {
    if (!name.empty() && !is_wanted(name, own) && !is_wanted(name, other)) return;
    if (!own.problem.empty() || !other.problem.empty()) return compare_bytes(name, own, other);
    CompareOptions options = options_;
    if (!name.empty()) options.names.clear();
    std::vector<Checkpoint> ranks{under_name(name, other.checkpoint)};
    for (std::size_t rank = 1; rank < actual_.size(); ++rank)
      ranks.push_back(actual_[rank].parts.at("").checkpoint);
    Comparison part = compare_files(under_name(name, own.checkpoint), ranks, options);
    total_.verdict = std::max(total_.verdict, part.verdict);
    append_all(total_.tensors, part.tensors);
    append_all(total_.only_expected, part.only_expected);
    append_all(total_.only_actual, part.only_actual);
    append_all(total_.causes, part.causes);
    append_all(total_.missing, part.missing);
    append_all(total_.notes, part.notes);
    if (name.empty() || total_.formats[0].empty())
      total_.formats = {own.checkpoint.format, other.checkpoint.format};
  }

  void compare_bytes(const std::string& name, const SavedPart& own, const SavedPart& other) {
    const std::size_t side = own.problem.empty() ? 1 : 0;
    if (!has_same_bytes(own, other)) return add_unread(side, name, side == 0 ? own : other);
    total_.notes.push_back(
        fmt::format("{} cannot be read, and has the same bytes on both sides.", own.files.front()));
  }

  void add_unread(std::size_t side, const std::string& name, const SavedPart& part) {
    total_.missing.push_back(
        {fmt::format("The {} {} may hold tensors, and could not be read: {}", kComparedSides[side],
                     part.files.front(), part.problem),
         fmt::format("Convert it to a format that compare reads, or {}.", how_to_exclude(name))});
  }

  void add_unpaired(std::size_t side) {
    Strings copies;
    Strings exports;
    Strings earlier;
    Strings alone;
    std::string example;
    for (const auto& [name, part] : sides_[side]) {
      if (sides_[1 - side].contains(name) || !is_wanted(name, part)) continue;
      if (part.is_earlier_step) {
        earlier.push_back(part.files.front());
      } else if (!part.problem.empty() && part.is_export) {
        exports.push_back(part.files.front());
      } else if (!part.problem.empty()) {
        add_unread(side, name, part);
      } else if (part.copy_of &&
                 has_same_weights(part.checkpoint, sides_[side].at(*part.copy_of).checkpoint)) {
        copies.push_back(part.files.front());
      } else {
        alone.push_back(part.files.front() + (part.copy_of ? " (with other weights)" : ""));
        if (example.empty()) example = name;
      }
    }
    const char* which = kComparedSides[side];
    if (!copies.empty())
      total_.notes.push_back(fmt::format("The {} side also has its weights in another form: {}.",
                                         which, listed(copies, 3)));
    if (!exports.empty())
      total_.notes.push_back(
          fmt::format("The {} side also has exports for other frameworks, which were not read: {}.",
                      which, listed(exports, 3)));
    if (!earlier.empty())
      total_.notes.push_back(fmt::format("The {} side also has steps that are not its latest: {}.",
                                         which, listed(earlier, 3)));
    if (!alone.empty())
      total_.missing.push_back(
          {fmt::format("Only the {} side has {}, whose tensors were therefore not compared", which,
                       listed(alone, 4)),
           fmt::format(
               "Copy what is missing, or {}. --main-only leaves out all but the main weights.",
               how_to_exclude(example))});
  }

  std::array<SavedParts, 2> sides_;
  const std::vector<SavedModel>& actual_;
  const CompareOptions& options_;
  Comparison total_;
};

}  // namespace

Comparison compare_models(const SavedModel& expected, const std::vector<SavedModel>& actual,
                          const CompareOptions& options) {
  return PartComparer(expected, actual, options).run();
}

}  // namespace shardiff
