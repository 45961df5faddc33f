// Encodes a batch of documents on several threads.
//
// Documents are divided at safe cuts into parts that about fill a window, and a *task* is a few
// parts. Threads take tasks in order. Whichever finishes the oldest gives results their places in
// the output, and copies them there while others do the same further on. Threads are started for
// the call and joined after it, so none is left to trouble a fork.
#pragma once

#include <exception>
#include <functional>
#include <shared_mutex>
#include <system_error>
#include <thread>

#include "encoder_pool.h"

namespace raytok {

class Batch {
 public:
  Batch(std::span<const Text> documents, const CutRule& cuts, const Options& options,
        EncoderPool& encoders)
      : documents_(documents), cuts_(cuts), options_(options), encoders_(encoders) {}

  // The calling thread calls `between_tasks`, which may throw to end the call.
  Output encode(size_t max_threads, const std::function<void()>& between_tasks) {
    size_t size = 0;
    for (const Text& document : documents_) size += document.size() + kDocumentCost;
    const size_t likely_ids = size / 3;
    prefer_huge_pages(output_.ids.room(likely_ids), likely_ids * sizeof(u32));
    output_.ends.push(0);

    const size_t threads = std::min(max_threads, size / kThreadSize);
    if (threads > 1) {
      encode_on_threads(threads, between_tasks);
    } else {
      for (std::vector<Part> parts; plan(parts); between_tasks()) {
        encoders_.encode(parts, options_, output_, true);
      }
    }
    output_.text_bytes += gap_bytes_;
    return std::move(output_);
  }

 private:
  static constexpr size_t kTaskSize = 2 * Encoder::kWindowBytes;
  static constexpr size_t kThreadSize = 2 * kTaskSize;  // less does not pay for starting one
  static constexpr size_t kDocumentCost = 8;            // so that empty documents fill a task too

  // The next task, or false if there is none.
  bool plan(std::vector<Part>& parts) {
    parts.clear();
    for (size_t size = 0; size < kTaskSize && row_ < documents_.size();) {
      const Text& document = documents_[row_];
      const size_t stop = cuts_.find(document, start_ + Encoder::kWindowBytes);
      parts.push_back({document.slice(start_, stop), start_ == 0, stop == document.size()});
      size += stop - start_ + kDocumentCost;
      if (stop == document.size()) {
        ++row_;
        start_ = 0;
      } else {
        start_ = stop + cuts_.gap;
        gap_bytes_ += cuts_.gap;
      }
    }
    return !parts.empty();
  }

  void encode_on_threads(size_t count, const std::function<void()>& between_tasks) {
    std::vector<std::thread> helpers;
    helpers.reserve(count);
    try {
      while (helpers.size() + 1 < count) helpers.emplace_back([this] { work([] {}); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
    }
    work(between_tasks);
    for (std::thread& helper : helpers) helper.join();
    if (error_) std::rethrow_exception(error_);
  }

  void work(const std::function<void()>& between_tasks) noexcept {
    std::unique_lock lock(mutex_);
    try {
      for (std::vector<Part> parts; !error_ && plan(parts);) {
        const size_t task = planned_++;
        lock.unlock();
        Output result;
        result.ids.room(kTaskSize / 3);
        encoders_.encode(parts, options_, result, true);
        between_tasks();
        lock.lock();
        finished_.emplace(task, std::move(result));
        while (auto oldest = finished_.extract(placed_)) {
          const size_t start = place(oldest.mapped());
          lock.unlock();
          copy(oldest.mapped().ids.view(), start);
          lock.lock();
        }
      }
    } catch (...) {
      if (!lock.owns_lock()) lock.lock();
      error_ = std::current_exception();
    }
  }

  // Returns where its ids go.
  size_t place(const Output& result) {
    const size_t start = output_.ids.size();
    for (const i64 end : result.ends) output_.ends.push(end + i64(start));
    std::unique_lock moving(copying_, std::defer_lock);
    if (!output_.ids.has_room(result.ids.size())) moving.lock();
    output_.ids.set_end(output_.ids.room(result.ids.size()) + result.ids.size());
    output_.text_bytes += result.text_bytes;
    output_.may_be_unfinished |= result.may_be_unfinished;
    ++placed_;
    return start;
  }

  void copy(std::span<const u32> ids, size_t start) {
    const std::shared_lock lock(copying_);
    std::ranges::copy(ids, output_.ids.data() + start);
  }

  std::span<const Text> documents_;
  const CutRule& cuts_;
  const Options& options_;
  EncoderPool& encoders_;
  Output output_;
  std::shared_mutex copying_;  // shared to copy into the output, and owned to move it

  std::mutex mutex_;  // for all below
  size_t row_ = 0;
  size_t start_ = 0;
  size_t gap_bytes_ = 0;
  size_t planned_ = 0;
  size_t placed_ = 0;
  std::map<size_t, Output> finished_;
  std::exception_ptr error_;
};

}  // namespace raytok
