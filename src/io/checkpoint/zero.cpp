// DeepSpeed's ZeRO checkpoint. The model's file has the parameters' names and shapes, and each
// rank's optimizer file has its part of the flat fp32 weights and of their state. Each expert has
// a file of its own.
#include <algorithm>
#include <utility>

#include "../pickle.hpp"
#include "formats.hpp"
#include "shardiff/numeric/views.hpp"
#include "zero_partitions.hpp"

namespace shardiff {
namespace {

ZeroGroup named_shapes(const PickleNode& dict) {
  ZeroGroup group;
  for (std::size_t i = 0; dict.keyed && i < dict.items.size(); i += 2)
    group.push_back({dict.items[i]->text, dict.items[i + 1]->as_shape()});
  return group;
}

// Takes the tensors whose names begin with `prefix` out, by the rest of their names.
TensorMap take_under(TensorFile& file, const std::string& prefix) {
  TensorMap found;
  for (auto at = file.tensors.lower_bound(prefix);
       at != file.tensors.end() && at->first.starts_with(prefix); at = file.tensors.erase(at))
    found[at->first.substr(prefix.size())] = at->second;
  return found;
}

std::string in_optimizer(std::string_view name) {
  return fmt::format("optimizer_state_dict.{}", name);
}

class ZeroReader {
 public:
  explicit ZeroReader(FolderReader& folder) : folder_(folder) {
    std::optional<std::string> first;
    for (const auto& name : folder.ending_with("mp_rank_00_model_states.pt")) {
      const bool is_expert = name.find("expert_") != std::string::npos;
      if (is_expert) checkpoint_.file.add(folder.tensors(name));
      if (!is_expert) models_.push_back(folder.tensors(name));
      if (!is_expert && !first) first = name;
    }
    if (!first) throw InputError("it has no mp_rank_00_model_states.pt");
    const Archive archive = open_zip(folder.bytes(*first));
    const auto inside = torch_folder(archive);
    if (!inside) throw InputError("{} is not a torch.save file", *first);
    Bytes bytes = archive.at(*inside + "data.pkl");
    pickle_ = parse_pickle(bytes);
    for (const auto& name : folder.ending_with("mp_rank_00_optim_states.pt")) {
      // With no ZeRO, each rank of experts saves its optimizer as it is.
      if (name.starts_with("expp_rank_")) {
        add_other_state(name.substr(0, name.find("_mp_rank")) + '.', folder.tensors(name).tensors);
        continue;
      }
      if (name.find(fmt::format("zero_pp_rank_{}_", ranks_.size())) == std::string::npos)
        throw InputError("the optimizer file of rank {} is missing", ranks_.size());
      ranks_.push_back(folder.tensors(name));
    }
  }

  Checkpoint read() && {
    const Index stage = ranks_.empty() ? 0 : zero_stage();
    checkpoint_.format = fmt::format("a DeepSpeed checkpoint of ZeRO stage {}", stage);
    checkpoint_.may_hold_state = true;
    TensorFile& file = checkpoint_.file;
    TensorFile& model = models_.front();
    file.tensors.merge(take_under(model, "module."));
    file.unsupported.merge(model.unsupported);
    file.unreached.merge(model.unreached);
    for (const char* name : {"global_steps", "global_samples", "skipped_steps"}) {
      if (model.numbers.contains(name)) file.numbers[name] = model.numbers.at(name);
    }
    note_missing_experts();
    if (stage > 0) {
      read_partitions(stage);
    } else if (!folder_.ending_with("zero_pp_rank_0_mp_rank_00_model_states.pt").empty()) {
      throw InputError("it has no optimizer files, in which stage 3 keeps the weights");
    }
    std::ignore = take_under(model, "frozen_param_fragments.");
    add_other_state("", model.tensors);
    add_own_buffers();
    for (const auto& name : folder_.ending_with("_states.pt")) {
      if (!folder_.sources().contains(name))
        file.unreached[name] = "the files of tensor- and pipeline-parallel ranks are not joined";
    }
    return std::move(checkpoint_);
  }

 private:
  [[nodiscard]] std::optional<Index> number(const std::string& name) const {
    const auto& numbers = ranks_.front().numbers;
    const auto found = numbers.find(in_optimizer(name));
    return found == numbers.end() ? std::nullopt : to_integer(found->second);
  }

  // It is an enumeration in later versions. The optimizer for bf16 has none, and partitions as
  // stage 1.
  [[nodiscard]] Index zero_stage() const {
    return std::clamp<Index>(number("zero_stage").value_or(number("zero_stage.0").value_or(1)), 1,
                             3);
  }

  // Fewer than the ranks, for experts that only some ranks have.
  [[nodiscard]] Index partition_count(std::size_t group) const {
    return number("partition_count")
        .value_or(number(fmt::format("partition_count.{}", group)).value_or(0));
  }

  // Under stage 3 each rank saves the model's buffers, and loads its own.
  void add_own_buffers() {
    for (std::size_t rank = 1; rank < models_.size(); ++rank) {
      TensorMap buffers = take_under(models_[rank], "module.");
      std::erase_if(buffers, [&](const auto& entry) {
        const auto first = checkpoint_.file.tensors.find(entry.first);
        return first != checkpoint_.file.tensors.end() &&
               (first->second.shape() != entry.second.shape() ||  // a parameter's placeholder
                bitwise_equal(first->second, entry.second));
      });
      add_other_state(fmt::format("rank{}.", rank), buffers);
    }
  }

  void note_missing_experts() {
    const PickleNode* counts = pickle_.root->find("num_experts");
    if (counts == nullptr || !ranks_.empty()) return;  // ZeRO's partitions have them all
    const Index present = std::ranges::count_if(folder_.sources(), [](const auto& entry) {
      return entry.first.find("expert_") != std::string::npos;
    });
    double total = 0;
    for (const PickleNode* count : counts->items) total += static_cast<double>(count->integer);
    if (static_cast<double>(present) < total)
      checkpoint_.file.unreached[kUnknownTensors] =
          fmt::format("only {} of its {} experts' files are there", present, total);
  }

  void read_partitions(Index stage) {
    for (const PickleNode* group : pickle_.root->at("param_shapes").items)
      groups_.push_back(named_shapes(*group));
    Index world = partition_count(0);
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      world = std::max(world, partition_count(group));
      for (std::size_t position = 0; auto& parameter : groups_[group])
        parameter.padding =
            number(fmt::format("param_alignment_paddings.{}.{}", group, position++)).value_or(0);
    }
    if (world != std::ssize(ranks_))
      throw InputError("it was saved by {}, and has the optimizer files of {}",
                       counted(world, "rank"), ranks_.size());
    for (std::size_t group = 0; stage < 3 && group < groups_.size(); ++group) read_group(group);
    if (stage == 3) read_stage_3();
    note_unread_state();
    const PickleNode* shared = pickle_.root->find("shared_params");
    TensorMap& tensors = checkpoint_.file.tensors;
    for (std::size_t i = 0; shared != nullptr && shared->keyed && i < shared->items.size();
         i += 2) {
      if (const auto source = tensors.find(shared->items[i + 1]->text); source != tensors.end())
        tensors[shared->items[i]->text] = source->second;
    }
  }

  // Each rank's tensor of that name, which is then accounted for.
  std::vector<Tensor> take(const std::string& key) {
    std::vector<Tensor> parts;
    for (auto& rank : ranks_) {
      const auto node = rank.tensors.extract(key);
      if (!node) throw InputError("an optimizer file has no '{}'", key);
      parts.push_back(node.mapped());
    }
    return parts;
  }

  // Each rank's optimizer state for one flat parameter, by name: exp_avg and exp_avg_sq for Adam,
  // and momentum_buffer for Muon.
  std::map<std::string, std::vector<Tensor>> take_states(const std::string& prefix) {
    Strings names;
    for (const auto& [name, tensor] : ranks_.front().tensors) {
      if (name.starts_with(prefix) && tensor.dimensions() == 1 && name != prefix + "step")
        names.push_back(name.substr(prefix.size()));
    }
    std::map<std::string, std::vector<Tensor>> states;
    for (const auto& name : names) states[name] = take(prefix + name);
    return states;
  }

  void add_weights(const TensorMap& tensors) {
    for (const auto& [name, tensor] : tensors) checkpoint_.file.tensors[name] = tensor;
  }

  void add_other_state(const std::string& prefix, const TensorMap& tensors,
                       const std::string& suffix = "") {
    for (const auto& [name, tensor] : tensors) {
      const std::string whole = fmt::format("{}{}{}", prefix, name, suffix);
      if (checkpoint_.file.tensors.emplace(whole, tensor).second)
        checkpoint_.optimizer_state.insert(whole);
    }
  }

  // State of an unknown form keeps no weight from being compared.
  void add_state(const std::string& key, const std::string& state,
                 const std::function<TensorMap()>& cut) {
    try {
      add_other_state("optimizer.state.", cut(), '.' + state);
    } catch (const InputError& error) {
      note_unread(key + state, error.what());
    }
  }

  void note_unread(const std::string& name, const std::string& reason) {
    checkpoint_.file.unreached[name] = reason;
    checkpoint_.optimizer_state.insert(name);
  }

  void note_unread_state() {
    for (const auto& rank : ranks_) {
      for (const auto& [name, tensor] : rank.tensors) {
        if (tensor.size() > 1)
          note_unread(name, "this optimizer state is in a form that cannot be cut into parameters");
      }
    }
  }

  // The partitions of one expert-parallel rank. Its data-parallel ranks are neighbours with
  // use_data_before_expert_parallelism, and otherwise lie the expert-parallel size apart.
  static std::vector<Tensor> of_expert_rank(const std::vector<Tensor>& all, Index expert_rank,
                                            Index partitions, bool are_neighbours) {
    std::vector<Tensor> parts;
    parts.reserve(partitions);
    for (Index part = 0; part < partitions; ++part)
      parts.push_back(all[are_neighbours ? (expert_rank * partitions) + part
                                         : (part * std::ssize(all) / partitions) + expert_rank]);
    return parts;
  }

  // Whether the weights are, once narrowed, those in the experts' own files.
  [[nodiscard]] bool fits_expert_files(const ZeroGroup& group,
                                       const std::vector<Tensor>& weights) const {
    try {
      return std::ranges::all_of(cut_runs(group, weights), [&](const auto& entry) {
        const auto own = checkpoint_.file.tensors.find(entry.first);
        return own == checkpoint_.file.tensors.end() ||
               bitwise_equal(converted(first_elements(entry.second, 1024), own->second.dtype()),
                             first_elements(own->second, 1024));
      });
    } catch (const InputError&) {
      return false;
    }
  }

  void read_group(std::size_t number) {
    const auto weights =
        take(in_optimizer(fmt::format("single_partition_of_fp32_groups.{}", number)));
    const std::string key = in_optimizer(fmt::format("base_optimizer_state.state.{}.", number));
    const auto states = take_states(key);
    const Index partitions = partition_count(number);
    if (partitions < 1 || std::ssize(ranks_) % partitions != 0)
      throw InputError("a group has {} for {}", counted(partitions, "partition"),
                       counted(std::ssize(ranks_), "rank"));
    const Index expert_ranks = std::ssize(ranks_) / partitions;
    std::vector<ZeroGroup> named{groups_[number]};
    try {
      for (Index rank = 1; rank < expert_ranks; ++rank)
        named.push_back(with_global_experts(groups_[number], rank, groups_));
    } catch (const UnsupportedTensor& reason) {
      for (const auto& parameter : groups_[number])
        checkpoint_.file.unreached[parameter.name] = reason.what();
      return;
    }
    const auto fits = [&](bool are_neighbours) {
      return fits_expert_files(named[0], of_expert_rank(weights, 0, partitions, are_neighbours));
    };
    const bool are_neighbours = expert_ranks > 1 && !fits(false) && fits(true);
    for (Index rank = 0; rank < expert_ranks; ++rank) {
      const auto own = of_expert_rank(weights, rank, partitions, are_neighbours);
      add_weights(cut_runs(named[rank], own));
      for (const auto& state : states) {
        add_state(key, state.first, [&] {
          const auto parts = of_expert_rank(state.second, rank, partitions, are_neighbours);
          const auto whole = cut_whole_parameters(named[rank], own, parts);
          if (!whole) return cut_runs(named[rank], parts);
          for (const auto& name : whole->unequal)
            checkpoint_.odd_replicas[fmt::format("optimizer.state.{}.{}", name, state.first)] =
                "two ranks hold all of it, with different bits";
          return whole->tensors;
        });
      }
    }
  }

  // The optimizer has several flat tensors for a large group, and never one for two groups.
  void read_stage_3() {
    std::vector<std::vector<Tensor>> weights(ranks_.size());
    std::vector<Index> ends;  // of each flat tensor, on one rank
    const auto key = [&] { return in_optimizer(fmt::format("fp32_flat_groups.{}", ends.size())); };
    while (ranks_.front().tensors.contains(key())) {
      for (std::size_t rank = 0; const Tensor& part : take(key())) weights[rank++].push_back(part);
      ends.push_back((ends.empty() ? 0 : ends.back()) + weights.front().back().size());
    }
    const auto flats = each_end_to_end(weights);
    Index first = 0;
    for (std::size_t next = 0; const auto& group : groups_) {
      add_weights(cut_equal_shares(group, flats, first));
      std::map<std::string, std::vector<std::vector<Tensor>>> states;
      const std::string prefix = in_optimizer("optimizer_state_dict.state.");
      for (; next < ends.size() && ends[next] <= first; ++next) {
        for (const auto& [state, parts] : take_states(fmt::format("{}{}.", prefix, next))) {
          states[state].resize(ranks_.size());
          for (std::size_t rank = 0; const Tensor& part : parts)
            states[state][rank++].push_back(part);
        }
      }
      for (const auto& state : states) {
        add_state(prefix, state.first, [&] {
          Index start = 0;
          return cut_equal_shares(group, each_end_to_end(state.second), start);
        });
      }
    }
    if (first != flats.front().size())
      throw InputError("{} of each partition belong to no parameter",
                       counted(flats.front().size() - first, "element"));
    join_frozen();
  }

  static std::vector<Tensor> each_end_to_end(const std::vector<std::vector<Tensor>>& by_rank) {
    std::vector<Tensor> flats(by_rank.size());
    std::ranges::transform(by_rank, flats.begin(), end_to_end);
    return flats;
  }

  void join_frozen() {
    const PickleNode* frozen = pickle_.root->find("frozen_param_shapes");
    for (const auto& parameter : frozen != nullptr ? named_shapes(*frozen) : ZeroGroup{}) {
      std::vector<Tensor> parts;
      for (const auto& model : models_) {
        const auto found = model.tensors.find("frozen_param_fragments." + parameter.name);
        if (found != model.tensors.end()) parts.push_back(found->second.flattened());
      }
      if (parts.size() != ranks_.size())
        throw InputError("a rank's part of '{}' is missing", parameter.name);
      Index first = 0;
      add_weights(cut_equal_shares({parameter}, parts, first));
    }
  }

  FolderReader& folder_;
  std::vector<TensorFile> models_;
  std::vector<TensorFile> ranks_;
  Pickle pickle_;  // of the first model file
  std::vector<ZeroGroup> groups_;
  Checkpoint checkpoint_;
};

}  // namespace

Checkpoint read_zero(FolderReader& folder) { return ZeroReader(folder).read(); }

}  // namespace shardiff
