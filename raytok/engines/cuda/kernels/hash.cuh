// The two kinds of hash table that hashing.py builds. Both probe linearly and are at most half
// full. Both compare whole keys, so a collision costs time and never an id.

INLINE u32 mix(u32 hash, u32 word) {
  hash = (hash ^ word) * 0x9E3779B1u;
  return hash ^ hash >> 15;
}

// From two numbers of ID_BITS to one of RANK_BITS, in one 8-byte load.
struct PairTable {
  const u64* entries;
  u32 mask;

  INLINE u32 find(u32 left, u32 right) const {
    const u64 key = (u64)left << ID_BITS | right;
    for (u32 slot = mix(mix(0, left), right);; ++slot) {
      COUNT_WORK(pair_probes);
      const u64 entry = entries[slot & mask];
      if (entry == ~0ull) return NONE;
      if (entry >> RANK_BITS == key) return entry & ((1u << RANK_BITS) - 1);
    }
  }
};

// A piece's bytes, four at a time and zero past its end, from aligned loads.
struct PieceWords {
  const u32* words;
  int shift, length;

  INLINE PieceWords(const u8* text, int start, int bytes)
      : words((const u32*)text + (start >> 2)), shift((start & 3) * 8), length(bytes) {}
  INLINE u32 operator[](int i) const {
    return __funnelshift_r(words[i], words[i + 1], shift) & low_bits((length - 4 * i) * 8);
  }
};

// From a piece to its id. An entry holds three words of key, then the length and the id, so one
// 16-byte load settles most pieces. For a longer key, the third word says where in `long_keys`
// to find the rest.
struct PieceTable {
  const uint4* entries;
  u32 mask;
  const u32* long_keys;

  INLINE u32 find(const PieceWords& piece) const {
    const u32 x = piece[0], y = piece[1], z = piece[2];
    const int words = (piece.length + 3) / 4;
    u32 slot = mix(mix(mix(piece.length, x), y), z);
    for (int i = 3; i < words; ++i) slot = mix(slot, piece[i]);

    for (;; ++slot) {
      COUNT_WORK(piece_probes);
      const uint4 entry = entries[slot & mask];
      if (entry.w == 0) return NONE;
      if (entry.w >> ID_BITS != (u32)piece.length || entry.x != x || entry.y != y) continue;
      bool same = entry.z == z;
      if (piece.length > INLINE_KEY_BYTES) {
        same = true;
        for (int i = 2; same && i < words; ++i) same = long_keys[entry.z + i] == piece[i];
      }
      if (same) return entry.w & ID_MASK;
    }
  }
};
