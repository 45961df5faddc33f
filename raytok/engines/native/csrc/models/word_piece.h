// WordPiece: the longest token that fits, again and again. If none does, the word is unknown.
#pragma once

#include "base/trie.h"
#include "models/model.h"

namespace raytok {

class WordPiece final : public Model {
 public:
  explicit WordPiece(const Tables& tables)
      : Model(tables),
        trie_(tables, "trie"),
        prefix_size_(tables.get<u8>("prefix").size()),
        after_prefix_(trie_.follow(tables.get<u8>("prefix"))),
        unknown_id_(tables.number("unknown_id")),
        max_characters_(tables.number("max_characters")) {}

  void take(Bytes word, bool /*is_first*/) override {
    if (word.size() > max_characters_ && count_characters(word) > max_characters_) {
      return take_id(unknown_id_);
    }
    u32* out = open_run(word.size());
    for (size_t at = 0; at < word.size();) {
      const Trie::Match match = trie_.longest(at == 0 ? trie_.root() : after_prefix_, word, at);
      if (match.value == kNone) return take_id(unknown_id_);
      *out++ = match.value;
      at = match.stop;
    }
    close_run(out);
  }

  bool measure(Bytes word, std::span<const u32> known, Buffer<Span>& spans) override {
    if (!known.empty() && known[0] == unknown_id_) {
      const Trie::Match first = trie_.longest(trie_.root(), word, 0);
      *spans.resize(1) = {0, u32(word.size())};
      return first.value != unknown_id_ || first.stop == word.size();  // or it may be spelled out
    }
    size_t prefix = 0;
    return lay_out(word.size(), known, spans,
                   [&](u32 id) { return size_of(id) - std::exchange(prefix, prefix_size_); });
  }

 private:
  Trie trie_;
  size_t prefix_size_;
  Trie::Node after_prefix_;
  u32 unknown_id_;
  u32 max_characters_;
};

}  // namespace raytok
