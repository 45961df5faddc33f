// The arrays that `tables.py` compiles, by name. They belong to the caller, and are trusted.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/memory.h"

namespace raytok {

constexpr int kSymbolBits = 21;  // of a symbol, an id or a code point
constexpr u32 kNone = (1U << kSymbolBits) - 1;

// In place of an id, where only the reference can tell what the text should get.
constexpr u32 kUnfinished = 0xFFFFFF;

class Tables {
 public:
  using Arrays = std::map<std::string, Bytes>;

  explicit Tables(Arrays arrays) : arrays_(std::make_shared<Arrays>(std::move(arrays))) {}

  Tables within(const std::string& name) const {
    Tables inner = *this;
    inner.prefix_ += name + ".";
    return inner;
  }

  bool has(const std::string& name) const { return arrays_->contains(prefix_ + name); }

  template <class T>
  std::span<const T> get(const std::string& name) const {
    const Bytes bytes = arrays_->at(prefix_ + name);
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  u32 number(const std::string& name) const { return get<u32>(name)[0]; }
  bool flag(const std::string& name) const { return number(name) != 0; }

  std::string word(const std::string& name) const {
    const auto letters = get<char>(name);
    return {letters.begin(), letters.end()};
  }

 private:
  std::shared_ptr<const Arrays> arrays_;
  std::string prefix_;
};

// A value for each number of 21 bits. Blocks of 256 that are alike are stored once.
template <class T>
class PointTable {
 public:
  PointTable() = default;
  explicit PointTable(const Tables& tables)
      : index_(tables.get<u16>("index").data()), blocks_(tables.get<T>("blocks").data()) {}

  const T& operator[](u32 point) const {
    return blocks_[size_t{index_[point >> 8]} << 8 | (point & 255)];
  }

 private:
  const u16* index_ = nullptr;
  const T* blocks_ = nullptr;
};

}  // namespace raytok
