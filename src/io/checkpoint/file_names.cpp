#include "file_names.hpp"

#include <algorithm>
#include <array>

namespace shardiff {
namespace {

bool matches_any(std::initializer_list<const char*> patterns, const std::string& name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(patterns, [&](const char* each) { return name_matches(each, lower); });
}

bool has_suffix_in(std::string_view suffixes, const std::string& name) {
  const auto dot = name.rfind('.');
  return dot != std::string::npos &&
         std::ranges::count(split(suffixes, ' '), lower_case(name.substr(dot + 1))) > 0;
}

// Where "-00001-of-00003" begins and ends.
std::optional<std::pair<std::size_t, std::size_t>> shard_numbers_in(const std::string& name) {
  constexpr const char* kDigits = "0123456789";
  const auto of = name.rfind("-of-");
  if (of == std::string::npos || of == 0) return std::nullopt;
  const auto first = name.find_last_not_of(kDigits, of - 1);
  const auto end = std::min(name.find_first_not_of(kDigits, of + 4), name.size());
  if (first == std::string::npos || first + 1 == of || end == of + 4) return std::nullopt;
  return std::pair(first, end);
}

// Without a variant such as .fp16, and with one name for each library's usual weights.
std::string family_of(const std::string& name) {
  const std::string stem = stem_of(name);
  const std::string base = stem.substr(0, stem.find('.'));
  return base == "pytorch_model" || base == "consolidated" ? "model" : base;
}

}  // namespace

bool is_macos_sidecar(const std::string& name) { return name.starts_with("._"); }

bool is_tool_folder(const std::string& name) {
  return matches_any({".git", ".cache", ".locks", ".no_exist", ".ipynb_checkpoints", "__pycache__",
                      "__macosx", ".huggingface"},
                     name);
}

bool never_holds_tensors(const std::string& name) {
  return is_macos_sidecar(name) ||
         matches_any({"*tfevents*", ".ds_store", "thumbs.db", "*tokenizer*.model*", "*piece*.model",
                      "*.bpe.model"},
                     name) ||
         has_suffix_in(
             "json jsonl txt md yaml yml toml ini cfg csv tsv log out err xml html jinja py pyc sh "
             "ipynb lock wandb spm tiktoken png jpg jpeg gif webp svg pdf wav mp3 flac mp4",
             name);
}

bool has_tensor_suffix(const std::string& name) {
  return has_suffix_in(
      "safetensors pt pth bin ckpt npy npz pkl pickle p joblib distcp h5 msgpack onnx gguf", name);
}

bool is_index(const std::string& name) {
  return !is_macos_sidecar(name) && matches_any({"*.index.json", "*.index.*.json"}, name);
}

std::optional<std::string> shard_set_of(const std::string& name) {
  const auto numbers = shard_numbers_in(name);
  if (!numbers) return std::nullopt;
  // PyTorch's writer for Hugging Face puts each rank's number in front.
  const std::string before = name.substr(0, numbers->first);
  return (before.starts_with("shard-") ? without_numbers(before) : before) +
         name.substr(name.rfind("-of-"));
}

std::string stem_of(const std::string& name) {
  std::string plain = name;
  if (const auto numbers = shard_numbers_in(name))
    plain.erase(numbers->first, numbers->second - numbers->first);
  Strings parts = split(plain, '.');
  if (parts.size() > 1) parts.pop_back();
  for (const char* word : {"index", "safetensors", "bin"}) {
    if (is_index(name) && parts.front() != word) std::erase(parts, word);
  }
  const std::string stem = joined(parts, ".");
  return stem.empty() ? name : stem;
}

std::string rank_set_of(const std::string& name) {
  std::string pattern = without_numbers(name);
  const std::string lower = lower_case(name);
  for (const std::string_view word : {"step", "epoch", "iter"}) {
    const auto first = lower.find_first_of("0123456789", lower.find(word));
    if (first != std::string::npos)
      return pattern + name.substr(first, name.find_first_not_of("0123456789", first) - first);
  }
  return pattern;
}

bool is_training_state(const std::string& name) {
  return matches_any({"optim*", "scheduler*", "rng_state*", "random_states*", "scaler*", "sampler*",
                      "training_args*", "extra_state*"},
                     name);
}

std::optional<int> loading_order(const std::string& name) {
  // transformers takes a whole file before an index, and diffusers an index first.
  constexpr std::array kOrder{"model.safetensors",
                              "model.safetensors.index.json",
                              "model-*-of-*[0-9].safetensors",
                              "pytorch_model.bin",
                              "pytorch_model.bin.index.json",
                              "pytorch_model-*-of-*[0-9].bin",
                              "diffusion_pytorch_model.safetensors.index.json",
                              "diffusion_pytorch_model.safetensors",
                              "diffusion_pytorch_model.bin",
                              "diffusion_pytorch_model.bin.index.json",
                              "adapter_model.safetensors",
                              "adapter_model.bin",
                              "*.safetensors*.index*.json",
                              "*.bin*.index*.json"};
  const auto* found =
      std::ranges::find_if(kOrder, [&](const char* each) { return name_matches(each, name); });
  return found == kOrder.end() ? std::nullopt
                               : std::optional(static_cast<int>(found - kOrder.begin()));
}

bool is_named_as_copy(const std::string& name, const std::string& of) {
  return family_of(name) == family_of(of);
}

bool is_export(const std::string& path) {
  return matches_any(
      {"tf_model*.h5", "flax_model*.msgpack", "diffusion_flax_model*.msgpack", "rust_model.ot",
       "model.onnx*", "onnx/*", "openvino_model*.bin", "*.tflite", "coreml/*"},
      path);
}

}  // namespace shardiff
