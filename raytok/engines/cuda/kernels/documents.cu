// Step 1, first part: mark where documents start, and check that each is UTF-8.
//
// Reads the job. Writes `starts`, and job->malformed, which turns every later kernel off.
// Checking here spares the host a pass over the text that would be slower than the whole graph.

INLINE bool is_well_formed(const u8* text, int p, int size) {
  const u8 lead = text[p];
  if (is_continuation(lead)) {  // its lead byte checks it, if it has one
    for (int back = 1; back <= min(p, 3); ++back)
      if (!is_continuation(text[p - back])) return width_of(text[p - back]) > back;
    return false;
  }
  const Character found = character_at(text, p);
  if (lead > 0xF4 || p + found.width > size) return false;
  for (int i = 1; i < found.width; ++i)
    if (!is_continuation(text[p + i])) return false;
  const u32 least = found.width == 2 ? 0x80 : found.width == 3 ? 0x800 : 0x10000;
  return found.point >= least && found.point < 0x110000 && (found.point & ~0x7FFu) != 0xD800;
}

KERNEL(THREADS) mark_documents(Job* job, u32* starts) {
  const u8* text = job->text();
  const int size = job->size;
  bool valid = true;

  for (int document = thread_index(); document <= job->documents; document += thread_count()) {
    const int start = job->offsets()[document];
    set_bit(starts, start);
    valid &= start == size || !is_continuation(text[start]);
  }
  for (int base = thread_index() * 16; base < size; base += thread_count() * 16) {
    const uint4 bytes = *(const uint4*)(text + base);
    if (((bytes.x | bytes.y | bytes.z | bytes.w) & 0x80808080) == 0) continue;
    for (int p = base; p < min(base + 16, size); ++p)
      if (text[p] >= 0x80) valid &= is_well_formed(text, p, size);
  }
  if (!valid) atomicOr((u32*)&job->malformed, 1u);
}
