#pragma once

#include <optional>

#include "shardiff/numeric/text.hpp"

// What the libraries' names for their files say about them.
namespace shardiff {

// macOS leaves a "._" file beside each one that it copies to another disk.
[[nodiscard]] bool is_macos_sidecar(const std::string& name);
// Such as .git, whose large-file store has copies of the weights.
[[nodiscard]] bool is_tool_folder(const std::string& name);

// Configurations, logs, tokenizers, pictures and code.
[[nodiscard]] bool never_holds_tensors(const std::string& name);
// Even if the file is empty, or only a pointer to a large file that was not downloaded.
[[nodiscard]] bool has_tensor_suffix(const std::string& name);

[[nodiscard]] bool is_index(const std::string& name);
// The same for all of model-00001-of-00003.safetensors and its fellows. Nothing for other files.
[[nodiscard]] std::optional<std::string> shard_set_of(const std::string& name);
// Without the format and a shard's number: model.fp16 for model.fp16-00001-of-00002.safetensors.
[[nodiscard]] std::string stem_of(const std::string& name);

// The same for files whose names differ only in their numbers, other than a step's or an epoch's.
[[nodiscard]] std::string rank_set_of(const std::string& name);

// An optimizer's, a scheduler's or a generator's state.
[[nodiscard]] bool is_training_state(const std::string& name);

// The order in which a library looks for the weights of a folder. Nothing for other files.
[[nodiscard]] std::optional<int> loading_order(const std::string& name);
// Whether one file is named as the other's weights would be in another format or dtype.
[[nodiscard]] bool is_named_as_copy(const std::string& name, const std::string& of);
// Whether it has the Hub's usual name for the model in TensorFlow, Flax, ONNX or the like.
// `path` may have its folders.
[[nodiscard]] bool is_export(const std::string& path);

}  // namespace shardiff
