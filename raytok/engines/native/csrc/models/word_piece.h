// WordPiece: the longest token that fits, again and again. If none does, the word is unknown.
#pragma once

#include "base/trie.h"
#include "models/model.h"

namespace raytok {

class WordPiece final : public Model {
 public:
  explicit WordPiece(const Tables& tables)
      : trie_(tables, "trie"),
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

 private:
  Trie trie_;
  Trie::Node after_prefix_;
  u32 unknown_id_;
  u32 max_characters_;
};

}  // namespace raytok
