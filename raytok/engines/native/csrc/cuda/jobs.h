// The host's side of the CUDA engine, going in: divides a batch into jobs, and writes a job's text
// to pinned memory. That write is the only copy of the text, whatever form the caller has it in.
#pragma once

#include <vector>

#include "cuts.h"

namespace raytok {

// A batch where its owner keeps it.
class Source {
 public:
  explicit Source(std::vector<Text> strings) : strings_(std::move(strings)), own_offsets_{0} {
    own_offsets_.reserve(strings_.size() + 1);
    for (const Text& text : strings_) {
      own_offsets_.push_back(own_offsets_.back() + i64(text.size() * text.max_width()));
    }
    offsets_ = own_offsets_;
  }
  Source(Bytes utf8, std::span<const i64> offsets) : utf8_(utf8), offsets_(offsets) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() = default;

  size_t rows() const { return offsets_.size() - 1; }

  // The UTF-8 before a row. For strings it is the most there could be, which needs no reading.
  size_t bytes_before(size_t row) const { return offsets_[row]; }

  Text operator[](size_t row) const {
    if (!strings_.empty()) return strings_[row];
    return {utf8_.data() + offsets_[row], size_t(offsets_[row + 1] - offsets_[row]),
            Text::Form::kUtf8};
  }

  // Returns the end of what it wrote. `starts` gets where each row starts.
  u8* write(size_t first, size_t count, u8* out, std::vector<int32_t>& starts) const {
    const u8* const begin = out;
    for (size_t row = first; row < first + count; ++row) {
      starts.push_back(int32_t(strings_.empty() ? offsets_[row] - offsets_[first] : out - begin));
      if (!strings_.empty()) out = strings_[row].write_utf8(out);
    }
    if (!strings_.empty()) return out;
    return std::ranges::copy(between(utf8_, offsets_[first], offsets_[first + count]), out).out;
  }

 private:
  std::vector<Text> strings_;
  std::vector<i64> own_offsets_;
  Bytes utf8_;
  std::span<const i64> offsets_;
};

// Some whole documents, or the part of one long document that lies between two safe cuts.
struct Job {
  size_t first_row;
  size_t rows;
  size_t start;  // in the first row
  size_t stop;   // in the last row
  bool opens;    // whether it holds the start of its first document
  bool closes;   // and the end of its last
  bool fits;     // if not, no safe cut was near enough
};

class JobPlanner {
 public:
  // A job has room for `text_bytes` in one document. Each further one takes `row_bytes` of that.
  JobPlanner(const Source& source, const CutRule& cuts, size_t text_bytes, size_t row_bytes)
      : source_(source), cuts_(cuts), text_bytes_(text_bytes), row_bytes_(row_bytes) {}

  std::vector<Job> plan() const {
    std::vector<Job> jobs;
    for (size_t row = 0; row < source_.rows();) {
      const size_t count = rows_that_fit(row);
      if (count > 0) {
        jobs.push_back({row, count, 0, source_[row + count - 1].size(), true, true, true});
      } else {
        divide(row, jobs);
      }
      row += std::max<size_t>(count, 1);
    }
    return jobs;
  }

 private:
  size_t rows_that_fit(size_t first) const {
    size_t low = 0;
    size_t high = source_.rows() - first;
    while (low < high) {
      const size_t count = high - (high - low) / 2;
      const size_t bytes = source_.bytes_before(first + count) - source_.bytes_before(first);
      if (bytes + (count - 1) * row_bytes_ <= text_bytes_) {
        low = count;
      } else {
        high = count - 1;
      }
    }
    return low;
  }

  void divide(size_t row, std::vector<Job>& jobs) const {
    const Text text = source_[row];
    const size_t most = text_bytes_ / text.max_width();
    for (size_t start = 0; start < text.size();) {
      size_t stop = text.size();
      if (stop - start > most) {
        stop = cuts_.find_last(text, start, start + most);
        if (stop == start) stop = cuts_.find(text, start);
      }
      jobs.push_back({row, 1, start, stop, start == 0, stop == text.size(), stop - start <= most});
      start = stop + cuts_.gap;
    }
  }

  const Source& source_;
  const CutRule& cuts_;
  size_t text_bytes_;
  size_t row_bytes_;
};

// The most that `write_job` writes, besides `Text::kSpoiledBytes`.
inline size_t max_bytes_of(const Source& source, const Job& job) {
  if (job.rows > source.rows() || job.first_row > source.rows() - job.rows ||
      job.stop > source[job.first_row + job.rows - 1].size()) {
    throw std::invalid_argument("the job is of another batch");
  }
  if (!job.opens || !job.closes) return (job.stop - job.start) * source[job.first_row].max_width();
  return source.bytes_before(job.first_row + job.rows) - source.bytes_before(job.first_row);
}

// Writes a job's text to `out`, and returns where each document starts and where the last ends.
inline std::vector<int32_t> write_job(const Source& source, const Job& job, u8* out) {
  std::vector<int32_t> starts;
  starts.reserve(job.rows + 1);
  const u8* end = nullptr;
  if (job.opens && job.closes) {
    end = source.write(job.first_row, job.rows, out, starts);
  } else {
    starts.push_back(0);
    end = source[job.first_row].slice(job.start, job.stop).write_utf8(out);
  }
  starts.push_back(int32_t(end - out));
  return starts;
}

}  // namespace raytok
