// Makes a chain of steps from their tables, which are numbered from 0.
#pragma once

#include <vector>

#include "steps/added_tokens.h"
#include "steps/normal_form.h"
#include "steps/patterns.h"
#include "steps/precompiled.h"

namespace raytok {

class Chain {
 public:
  Chain(const Tables& tables, Sink& sink) : head_(&sink) {
    for (u32 index = tables.number("count"); index-- > 0;) {
      steps_.push_back(make_step(tables.within(std::to_string(index)), {*head_, sink}));
      head_ = steps_.back().get();
    }
  }

  void take(Bytes segment, bool is_first) const {
    if (!segment.empty()) head_->take(segment, is_first);
  }

 private:
  static std::unique_ptr<Step> make_step(const Tables& tables, Link link) {
    const std::string kind = tables.word("kind");
    if (kind == "FindAdded") return std::make_unique<FindAdded>(tables, link);
    if (kind == "Normalize") return std::make_unique<Normalize>(tables, link);
    if (kind == "MapCharacters") return std::make_unique<MapCharacters>(tables, link);
    if (kind == "Precompiled") return std::make_unique<Precompiled>(tables, link);
    if (kind == "Strip") return std::make_unique<Strip>(tables, link);
    if (kind == "Replace") return std::make_unique<Replace>(tables, link);
    if (kind == "Prefix") return std::make_unique<Prefix>(tables, link);
    if (kind == "Split") return std::make_unique<Split>(tables, link);
    if (kind == "SpellBytes") return std::make_unique<SpellBytes>(tables, link);
    throw std::invalid_argument("there is no step called " + kind);
  }

  std::vector<std::unique_ptr<Step>> steps_;
  Stage* head_;
};

}  // namespace raytok
