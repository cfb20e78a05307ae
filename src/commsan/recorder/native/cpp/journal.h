// Writes issues, completions and events to the ring, as writer/journal.py and writer/ring.py do.
#pragma once

#include <time.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "state.h"

namespace commsan {

// From format.py.
enum Kind : uint8_t { kIssue = 2, kIssueNative = 3, kDone = 4, kFailed = 5, kHandedOver = 6 };
constexpr uint8_t kTextStart = 8, kTextMore = 9, kTextEnd = 10;
constexpr size_t kHeaderBytes = 64;

struct __attribute__((packed, aligned(4))) Record {
  uint8_t kind = 0, unused = 0;
  uint16_t subject = 0;
  uint32_t signature = 0, stack = 0;
  uint64_t value = 0, time = 0;
};
constexpr size_t kSlotBytes = sizeof(Record) + sizeof(uint32_t);  // a stamp follows the record
static_assert(kSlotBytes == 32 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct Text {
  uint8_t kind = 0, length = 0;
  char bytes[26] = {};
};
static_assert(sizeof(Text) == sizeof(Record));

inline Bound issue_in_python{"issue"};

// Returns the number of the slot. Nothing here can let another thread run.
inline Ref fill_slot(PyObject* ring, const void* content) {
  Ref slot = Ref::of(PyIter_Next(Ring::_numbers.of(ring)));
  const uint64_t number = PyLong_AsLongLong(slot);
  Py_buffer file;
  check(PyObject_GetBuffer(Ring::_memory.of(ring), &file, PyBUF_WRITABLE));
  const size_t slots = (file.len - kHeaderBytes) / kSlotBytes;
  char* place = static_cast<char*>(file.buf) + kHeaderBytes + number % slots * kSlotBytes;
  // The supervisor reads meanwhile, and takes a slot for written once it has its stamp.
  auto* stamp = reinterpret_cast<uint32_t*>(place + sizeof(Record));
  std::memcpy(place, content, sizeof(Record));
  __atomic_store_n(stamp, static_cast<uint32_t>(number + 1), __ATOMIC_RELEASE);
  PyBuffer_Release(&file);
  return slot;
}

inline uint64_t monotonic_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ULL + now.tv_nsec;
}

inline Ref put(PyObject* journal, const Record& record) {
  Ref slot = fill_slot(Journal::ring.of(journal), &record);
  Journal::last_activity.set(journal, slot);
  return slot;
}

// Ring.put_json, which returns the number of the event's last slot.
inline Ref put_json(PyObject* ring, const char* text, size_t left) {
  for (bool is_first = true;; is_first = false) {
    Text part;
    part.length = std::min(left, sizeof part.bytes);
    std::memcpy(part.bytes, text, part.length);
    text += part.length;
    left -= part.length;
    part.kind = left != 0 ? kTextMore : kTextEnd;
    if (is_first) part.kind = kTextStart;
    Ref slot = fill_slot(ring, &part);
    if (part.kind == kTextEnd) return slot;
  }
}

// Returns the operation's OpRef. Its signature has a lane, and `subject` may be None.
inline Ref issue(PyObject* journal, PyObject* signature, PyObject* stack, Kind kind,
                 PyObject* subject) {
  Ref ref = new_instance(OpRef::type);  // first, since other threads may run meanwhile
  PyObject* segment = Journal::_segment.of(journal);
  const bool is_defined = Signature::segment.of(signature) == segment &&
                          Stack::segment.of(stack) == segment &&
                          (subject == Py_None || Subject::segment.of(subject) == segment);
  const bool is_full =
      Journal::last_activity.int_of(journal) >= Journal::_segment_end.int_of(journal);
  if (is_full || !is_defined) {
    return call(issue_in_python, journal, signature, stack, new_int(kind), subject);
  }

  PyObject* lane = Signature::lane.of(signature);
  Record record;
  record.kind = kind;
  record.subject = subject == Py_None ? 0 : Subject::id.int_of(subject);
  record.signature = Signature::id.int_of(signature);
  record.stack = Stack::id.int_of(stack);
  record.value = LaneCounter::count.int_of(lane) + 1;
  record.time = monotonic_ns();
  const Ref seq = new_int(record.value);
  OpRef::slot.set(ref, put(journal, record));
  LaneCounter::count.set(lane, seq);
  OpRef::seq.set(ref, seq);
  OpRef::signature.set(ref, signature);
  OpRef::stack.set(ref, stack);
  return ref;
}

// `wait_began` is 0 where the wait began with the issue.
inline void finish(PyObject* journal, PyObject* ref, Kind kind, uint64_t wait_began = 0) {
  Record record;
  record.kind = kind;
  record.time = monotonic_ns();
  if (wait_began != 0) {
    record.stack = std::min<uint64_t>((record.time - wait_began) / 1000 + 1, UINT32_MAX);
  }
  record.value = OpRef::slot.int_of(ref);
  put(journal, record);
  if (!Journal::on_finish.is_none(journal)) {
    call(Ref(Journal::on_finish.of(journal)), journal, ref, new_int(kind));
  }
}

}  // namespace commsan
