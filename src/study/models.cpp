#include "models.hpp"

#include <array>

#include "shardiff/config/vocabulary.hpp"

namespace shardiff {
namespace {

struct ModelShape {
  const char* name;
  Index hidden;
  Index ffn;
  Index vocab;
};

constexpr std::array<ModelShape, 6> kModels{{
    {"gpt2", 768, 3072, 50257},
    {"llama2-7b", 4096, 11008, 32000},
    {"llama3-8b", 4096, 14336, 128256},
    {"llama3-70b", 8192, 28672, 128256},
    {"llama3-405b", 16384, 53248, 128256},
    {"mistral-7b", 4096, 14336, 32000},
}};

}  // namespace

Json model_sizes(const std::string& model, const std::string& op) {
  Strings names;
  for (const auto& shape : kModels) names.emplace_back(shape.name);
  std::string name = lower_case(model);
  if (name.starts_with("llama-")) name.erase(name.find('-'), 1);
  const ModelShape& shape = kModels[choose_word(name, names)];
  const bool down = lower_case(op).starts_with("row");
  return {{"in", down ? shape.ffn : shape.hidden},
          {"out", down ? shape.hidden : shape.ffn},
          {"hidden", shape.hidden},
          {"ffn", shape.ffn},
          {"vocab", shape.vocab},
          {"elements", shape.hidden * shape.ffn}};
}

}  // namespace shardiff
