// DeepSpeed's ZeRO checkpoint. The model's file has the parameters' names and shapes, and each
// rank's optimizer file has its part of the flat fp32 weights and of their state.
#include <algorithm>

#include "../pickle.hpp"
#include "formats.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

constexpr std::string_view kOptimizer = "optimizer_state_dict.";

NamedShapes named_shapes(const PickleNode& dict) {
  NamedShapes shapes;
  for (std::size_t i = 0; dict.keyed && i < dict.items.size(); i += 2)
    shapes.emplace_back(dict.items[i]->text, dict.items[i + 1]->as_shape());
  return shapes;
}

// The tensors whose names begin with `prefix`, by the rest of their names.
TensorMap tensors_under(const TensorFile& file, const std::string& prefix) {
  TensorMap found;
  for (auto at = file.tensors.lower_bound(prefix);
       at != file.tensors.end() && at->first.starts_with(prefix); ++at)
    found[at->first.substr(prefix.size())] = at->second;
  return found;
}

Tensor end_to_end(const std::vector<Tensor>& parts) {
  std::vector<Tensor> flat;
  for (const Tensor& part : parts) {
    if (part.dtype() != parts.front().dtype())
      throw InputError("its partitions have different dtypes");
    if (part.size() > 0) flat.push_back(part.flattened());
  }
  return flat.empty() ? filled(DType::fp32, {0}, 0) : concatenate(flat, 0);
}

Tensor run_of(const Tensor& flat, Index first, Index count, const std::string& name) {
  if (first > flat.size() || count > flat.size() - first)
    throw InputError("its partitions end before '{}' does. Is a rank's file from another run?",
                     name);
  return slice(flat, 0, {first, count});
}

class ZeroReader {
 public:
  explicit ZeroReader(FolderReader& folder) : folder_(folder) {
    const Strings models = folder.ending_with("mp_rank_00_model_states.pt");
    if (models.empty()) throw InputError("it has no mp_rank_00_model_states.pt");
    for (const auto& name : models) models_.push_back(folder.tensors(name));
    const Archive archive = open_zip(folder.bytes(models.front()));
    const auto inside = torch_folder(archive);
    if (!inside) throw InputError("{} is not a torch.save file", models.front());
    Bytes bytes = archive.at(*inside + "data.pkl");
    pickle_ = parse_pickle(bytes);
    for (const auto& name : folder.ending_with("mp_rank_00_optim_states.pt")) {
      ranks_.push_back(folder.tensors(name));
      const auto at = name.find("zero_pp_rank_");
      const std::string wanted = fmt::format("zero_pp_rank_{}_", ranks_.size() - 1);
      if (at == std::string::npos || !name.substr(at).starts_with(wanted))
        throw InputError("the optimizer file of rank {} is missing", ranks_.size() - 1);
    }
  }

  Checkpoint read() && {
    const Index stage = ranks_.empty() ? 0 : zero_stage();
    checkpoint_.format = fmt::format("a DeepSpeed checkpoint of ZeRO stage {}", stage);
    checkpoint_.may_hold_state = true;
    TensorFile& file = checkpoint_.file;
    file.tensors = tensors_under(models_.front(), "module.");
    for (const auto& [name, reason] : models_.front().unsupported) file.unsupported[name] = reason;
    file.unreached = models_.front().unreached;
    for (const char* name : {"global_steps", "global_samples", "skipped_steps"}) {
      if (models_.front().numbers.contains(name))
        file.numbers[name] = models_.front().numbers.at(name);
    }
    if (stage > 0) {
      read_partitions(stage);
    } else if (!folder_.ending_with("_mp_rank_00_model_states.pt").empty()) {
      throw InputError("it has no optimizer files, in which stage 3 keeps the weights");
    }
    for (const auto& name : folder_.ending_with(".pt")) {
      if (!folder_.sources().contains(name))
        file.unreached[name] =
            "the files of tensor-, pipeline- and expert-parallel ranks are not joined";
    }
    return std::move(checkpoint_);
  }

 private:
  [[nodiscard]] std::optional<Index> number(const std::string& name) const {
    const auto& numbers = ranks_.front().numbers;
    const auto found = numbers.find(std::string(kOptimizer) + name);
    return found == numbers.end() ? std::nullopt : to_integer(found->second);
  }

  // It is an enumeration in later versions. The optimizer for bf16 has none, and partitions as
  // stage 1.
  [[nodiscard]] Index zero_stage() const {
    return std::clamp<Index>(number("zero_stage").value_or(number("zero_stage.0").value_or(1)), 1,
                             3);
  }

  void read_partitions(Index stage) {
    const Index world = number("partition_count").value_or(number("partition_count.0").value_or(0));
    if (world != std::ssize(ranks_))
      throw InputError("it was saved by {}, and has the optimizer files of {}",
                       counted(world, "rank"), ranks_.size());
    for (const PickleNode* group : pickle_.root->at("param_shapes").items)
      groups_.push_back(named_shapes(*group));
    const std::string weights =
        stage == 3 ? "fp32_flat_groups." : "single_partition_of_fp32_groups.";
    const std::string states =
        stage == 3 ? "optimizer_state_dict.state." : "base_optimizer_state.state.";
    const auto cut = [&](const std::string& before, const std::string& after,
                         const std::string& state) {
      if (stage == 3) return cut_each_parameter(before, after, state);
      cut_each_group(before, after, state);
    };
    cut(std::string(kOptimizer) + weights, "", "");
    const std::string prefix = std::string(kOptimizer) + states;
    for (const auto& [state, tensor] : tensors_under(ranks_.front(), prefix + "0.")) {
      if (tensor.dimensions() == 1 && state != "step") cut(prefix, '.' + state, state);
    }
    if (stage == 3) join_frozen();
    const PickleNode* shared = pickle_.root->find("shared_params");
    TensorMap& tensors = checkpoint_.file.tensors;
    for (std::size_t i = 0; shared != nullptr && shared->keyed && i < shared->items.size();
         i += 2) {
      if (const auto source = tensors.find(shared->items[i + 1]->text); source != tensors.end())
        tensors[shared->items[i]->text] = source->second;
    }
  }

  void add(const std::string& parameter, const std::string& state, const Tensor& tensor) {
    const std::string name =
        state.empty() ? parameter : fmt::format("optimizer.state.{}.{}", parameter, state);
    checkpoint_.file.tensors[name] = tensor;
    if (!state.empty()) checkpoint_.optimizer_state.insert(name);
  }

  // Stages 1 and 2 lay a group's parameters end to end, and give each rank a run of that.
  void cut_each_group(const std::string& before, const std::string& after,
                      const std::string& state) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      const std::string key = fmt::format("{}{}{}", before, group, after);
      std::vector<Tensor> parts;
      for (const auto& rank : ranks_) {
        if (!rank.tensors.contains(key)) throw InputError("an optimizer file has no '{}'", key);
        parts.push_back(rank.tensors.at(key));
      }
      const Tensor flat = end_to_end(parts);
      Index first = 0;
      for (std::size_t position = 0; const auto& [name, shape] : groups_[group]) {
        add(name, state, run_of(flat, first, element_count(shape), name).reshaped(shape));
        const auto padding =
            number(fmt::format("param_alignment_paddings.{}.{}", group, position++));
        first += element_count(shape) + std::clamp<Index>(padding.value_or(0), 0, flat.size());
      }
      if (flat.size() - first >= 2 * std::ssize(ranks_))
        throw InputError("{} of '{}' belong to no parameter",
                         counted(flat.size() - first, "element"), key);
    }
  }

  // Stage 3 gives each rank an equal run of every parameter, with padding after the last.
  void cut_each_parameter(const std::string& before, const std::string& after,
                          const std::string& state) {
    std::vector<Tensor> flats;
    for (const auto& rank : ranks_) {
      std::vector<Tensor> parts;
      for (auto at = rank.tensors.find(fmt::format("{}0{}", before, after));
           at != rank.tensors.end();
           at = rank.tensors.find(fmt::format("{}{}{}", before, parts.size(), after)))
        parts.push_back(at->second);
      flats.push_back(end_to_end(parts));
    }
    Index first = 0;
    for (const auto& group : groups_) {
      for (const auto& [name, shape] : group) {
        const Index share = ceil_div(element_count(shape), std::ssize(flats));
        std::vector<Tensor> parts;
        parts.reserve(flats.size());
        for (const Tensor& flat : flats) parts.push_back(run_of(flat, first, share, name));
        add(name, state, run_of(end_to_end(parts), 0, element_count(shape), name).reshaped(shape));
        first += share;
      }
    }
    if (first != flats.front().size())
      throw InputError("{} of each partition belong to no parameter",
                       counted(flats.front().size() - first, "element"));
  }

  void join_frozen() {
    const PickleNode* frozen = pickle_.root->find("frozen_param_shapes");
    for (const auto& [name, shape] : frozen != nullptr ? named_shapes(*frozen) : NamedShapes{}) {
      std::vector<Tensor> parts;
      for (const auto& model : models_) {
        const auto found = model.tensors.find("frozen_param_fragments." + name);
        if (found != model.tensors.end()) parts.push_back(found->second);
      }
      if (parts.size() != ranks_.size()) throw InputError("a rank's part of '{}' is missing", name);
      add(name, "", run_of(end_to_end(parts), 0, element_count(shape), name).reshaped(shape));
    }
  }

  FolderReader& folder_;
  std::vector<TensorFile> models_;
  std::vector<TensorFile> ranks_;
  Pickle pickle_;  // of the first model file
  std::vector<NamedShapes> groups_;
  Checkpoint checkpoint_;
};

}  // namespace

Checkpoint read_zero(FolderReader& folder) { return ZeroReader(folder).read(); }

}  // namespace shardiff
