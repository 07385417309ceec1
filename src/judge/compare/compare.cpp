#include "shardiff/judge/compare.hpp"

#include <algorithm>
#include <utility>

#include "conversion.hpp"
#include "notes.hpp"
#include "one_tensor.hpp"
#include "pairing.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

bool holds_one_tensor(const TensorFile& file) {
  return file.tensors.size() == 1 && file.unsupported.empty() && file.unreached.empty();
}

// A conversion does the same to every layer, and that is one finding.
void merge_equal_causes(std::vector<Finding>& causes) {
  std::map<std::pair<Cause, std::string>, std::size_t> places;
  for (Finding& cause : std::exchange(causes, {})) {
    // Those with a remedy of their own are about the conversion, and not about one tensor.
    const bool is_shared = !cause.remedy.empty();
    const auto [place, is_new] = places.try_emplace({cause.cause, cause.evidence}, causes.size());
    if (is_new || !is_shared) {
      causes.push_back(std::move(cause));
    } else {
      causes[place->second].tensors.push_back(cause.tensors.front());
    }
  }
}

class FileComparer {
 public:
  FileComparer(const Checkpoint& expected, const std::vector<Checkpoint>& actual,
               const CompareOptions& options)
      : sides_{&expected, &actual.front()},
        actual_(actual),
        options_(options),
        own_(expected.file.tensors) {
    // Names are paired with those of all ranks. Contents can only be if one rank has everything.
    for (const auto& rank : actual) {
      merged_.tensors.insert(rank.file.tensors.begin(), rank.file.tensors.end());
      merged_.unreached.insert(rank.file.unreached.begin(), rank.file.unreached.end());
      merged_.unsupported.insert(rank.file.unsupported.begin(), rank.file.unsupported.end());
    }
    const bool are_lone = holds_one_tensor(expected.file) &&
                          std::ranges::all_of(actual, holds_one_tensor, &Checkpoint::file);
    if (!are_lone) names_ = pair_names(expected.file, merged_, options);
    for (const auto& [own, other] : names_) originals_[other] = own;
    for (const auto& rank : actual) {
      TensorMap& renamed = ranks_.emplace_back();
      for (const auto& [name, tensor] : rank.file.tensors) {
        if (are_lone) originals_[name] = own_.begin()->first;
        if (originals_.contains(name)) renamed[originals_[name]] = tensor;
      }
    }
  }

  Comparison run() && {
    for (const std::size_t side : {0U, 1U}) add_unread(side);
    compare_pairs();
    for (const std::size_t side : {0U, 1U}) add_unpaired(side);
    if (!comparison_.missing.empty()) raise_to(Closeness::inconclusive);
    if (!comparison_.only_expected.empty() || !comparison_.only_actual.empty())
      raise_to(Closeness::different);
    merge_equal_causes(comparison_.causes);
    // A checkpoint's format decides what shares storage.
    const bool are_files = sides_[0]->format.empty() && sides_[1]->format.empty();
    if (are_files) note_aliases(sides_[0]->file, sides_[1]->file, comparison_);
    note_numbers(sides_[0]->file, sides_[1]->file, options_, comparison_.notes);
    note_nan(comparison_);
    return std::move(comparison_);
  }

 private:
  void raise_to(Closeness verdict) { comparison_.verdict = std::max(comparison_.verdict, verdict); }

  [[nodiscard]] const TensorFile& file_of(std::size_t side) const {
    return side == 0 ? sides_[0]->file : merged_;
  }

  [[nodiscard]] bool is_paired(std::size_t side, const std::string& name) const {
    return side == 0 ? names_.contains(name) || ranks_.front().contains(name)
                     : originals_.contains(name);
  }

  // Either of a pair's names selects it, or leaves it out.
  [[nodiscard]] bool is_wanted(std::size_t side, const std::string& name) const {
    const auto& partners = side == 0 ? names_ : originals_;
    const auto partner = partners.find(name);
    const std::string& other = partner != partners.end() ? partner->second : name;
    return (options_.wants(name) || options_.wants(other)) && !options_.excludes(name) &&
           !options_.excludes(other);
  }

  // A folder of weights has no place for an optimizer's state, so that it lacks it says nothing.
  [[nodiscard]] bool is_spare_state(std::size_t side, const std::string& name) const {
    return sides_[side]->optimizer_state.contains(name) && !is_paired(side, name) &&
           !sides_[1 - side]->may_hold_state && !has_paired_state_[side];
  }

  void add_unread(std::size_t side) {
    has_paired_state_[side] = std::ranges::any_of(
        sides_[side]->optimizer_state, [&](const auto& name) { return is_paired(side, name); });
    for (const auto& [name, reason] : file_of(side).unsupported) {
      if (is_wanted(side, name) && !is_spare_state(side, name))
        throw InputError("cannot read the {} tensor '{}': {}. --exclude can leave it out",
                         kComparedSides[side], name, reason);
    }
    for (const auto& [name, reason] : file_of(side).unreached) {
      if (name == kUnknownTensors) {
        comparison_.missing.push_back(
            {fmt::format("Some {} tensors could not be read: {}", kComparedSides[side], reason),
             "Copy or download the missing files again."});
      } else if (is_wanted(side, name) && !is_spare_state(side, name)) {
        comparison_.missing.push_back(
            {fmt::format("The {} '{}' could not be read: {}", kComparedSides[side], name, reason),
             "Save or copy it again, or leave it out with --exclude."});
      }
    }
  }

  void compare_pairs() {
    const Progress progress;
    Index total = 0;
    Index done = 0;
    for (const auto& [name, tensor] : own_) total += is_wanted(0, name) ? tensor.byte_count() : 0;
    const ContentIndex index(own_, ranks_.front());
    for (const auto& [name, tensor] : own_) {
      auto pieces = is_wanted(0, name) ? chunks_of(ranks_, name) : std::vector<Chunk>{};
      if (pieces.empty()) continue;
      progress.update("comparing MB", done >> 20, total >> 20);
      done += tensor.byte_count();
      const auto if_misplaced = [&, &name = name] {
        return ranks_.size() == 1 ? misplacing_cause(name, own_, ranks_.front(), index)
                                  : std::nullopt;
      };
      ComparedTensor& result = comparison_.tensors.emplace_back(
          compare_tensor(name, tensor, std::move(pieces), std::ssize(ranks_), options_,
                         if_misplaced, comparison_.causes));
      if (names_.contains(name) && names_[name] != name) result.actual_name = names_[name];
      for (const std::size_t side : {0U, 1U}) check_replicas(side, result);
      raise_to(result.verdict);
    }
  }

  void check_replicas(std::size_t side, ComparedTensor& result) {
    const std::string& name =
        side == 0 || result.actual_name.empty() ? result.tensor.name : result.actual_name;
    const auto odd = sides_[side]->odd_replicas.find(name);
    if (odd == sides_[side]->odd_replicas.end()) return;
    result.verdict = Closeness::different;
    result.problem = fmt::format("on the {} side, {}", kComparedSides[side], odd->second);
    comparison_.causes.push_back(Finding{Cause::replicas_disagree, odd->second}.found_in(
        kComparedSides[side], result.tensor.name));
  }

  // The paired tensor on its own side that an unpaired one has the bits of.
  [[nodiscard]] std::optional<std::string> tied_to(std::size_t side, const std::string& name,
                                                   const ContentIndex& index) const {
    const Tensor& tensor = file_of(side).tensors.at(name);
    for (const auto& other : is_uniform(tensor) ? Strings{} : index.find(tensor)) {
      if (other != name && is_paired(side, other) &&
          file_of(side).tensors.at(other).dtype() == tensor.dtype())
        return other;
    }
    return std::nullopt;
  }

  void add_unpaired(std::size_t side) {
    const TensorMap& tensors = file_of(side).tensors;
    const ContentIndex index(tensors, {});
    Index spare = 0;
    for (const auto& [name, tensor] : tensors) {
      if (is_paired(side, name) || !is_wanted(side, name)) continue;
      if (is_spare_state(side, name)) {
        ++spare;
        continue;
      }
      // It may be in a file that is missing.
      if (file_of(1 - side).unreached.contains(kUnknownTensors)) continue;
      const auto tied = actual_.size() == 1 ? tied_to(side, name, index) : std::nullopt;
      if (tied && sides_[1 - side]->ties_weights) {
        comparison_.notes.push_back(
            fmt::format("The tied weight '{}' is absent on the {} side, whose config.json ties it. "
                        "On the other it has the bits of '{}'.",
                        name, kComparedSides[1 - side], *tied));
        continue;
      }
      (side == 0 ? comparison_.only_expected : comparison_.only_actual).push_back(name);
      if (!tied) continue;
      const Finding finding{
          Cause::aliased_weight,
          fmt::format("this tied weight is absent. On the {} side it has the bits of {}",
                      kComparedSides[side], *tied),
          {},
          "Tie the two again after loading, or save both."};
      comparison_.causes.push_back(finding.found_in(kComparedSides[1 - side], name));
    }
    if (spare > 0)
      comparison_.notes.push_back(fmt::format(
          "The {} side also has {} of training state, which the other has no place for.",
          kComparedSides[side], counted(spare, "tensor")));
  }

  std::array<const Checkpoint*, 2> sides_;
  const std::vector<Checkpoint>& actual_;
  const CompareOptions& options_;
  const TensorMap& own_;
  TensorFile merged_;                             // the actual side's names
  std::map<std::string, std::string> names_;      // from the expected name to the actual one
  std::map<std::string, std::string> originals_;  // and back
  std::vector<TensorMap> ranks_;                  // under the expected names
  std::array<bool, 2> has_paired_state_{};
  Comparison comparison_;
};

}  // namespace

Comparison compare_files(const Checkpoint& expected, const std::vector<Checkpoint>& actual,
                         const CompareOptions& options) {
  return FileComparer(expected, actual, options).run();
}

}  // namespace shardiff
