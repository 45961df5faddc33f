// Makes the model that the tables name.
#pragma once

#include "models/bpe.h"
#include "models/unigram.h"
#include "models/word_piece.h"

namespace raytok {

inline std::unique_ptr<Model> make_model(const Tables& tables) {
  const std::string kind = tables.word("kind");
  if (kind == "ByteBpe") return std::make_unique<ByteBpe>(tables);
  if (kind == "CharacterBpe") return std::make_unique<CharacterBpe>(tables);
  if (kind == "WordPiece") return std::make_unique<WordPiece>(tables);
  if (kind == "Unigram") return std::make_unique<Unigram>(tables);
  throw std::invalid_argument("there is no model called " + kind);
}

}  // namespace raytok
