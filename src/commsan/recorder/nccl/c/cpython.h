// Reads the calling thread's Python frames, in whichever CPython the process has, if any.
//
// It never takes the GIL: NCCL's caller may hold a lock for which the GIL's holder is waiting. A
// thread's own frames cannot change while it is in here, and they keep their code objects alive.
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

#include "memory.h"

// Where CPython's private structures keep the innermost frame, and each frame's fields.
typedef struct {
  int in_thread;
  int in_c_frame;  // -1 unless the thread points to a C frame first
  int code, previous, instruction;
  bool has_index;  // the instruction is a number, and no address
} FrameLayout;

static const FrameLayout kLayouts[] = {{72, -1, 0, 8, 56, false},    // 3.13 and later
                                       {56, 0, 0, 8, 56, false},     // 3.12
                                       {56, 8, 32, 48, 56, false},   // 3.11
                                       {24, -1, 32, 24, 96, true}};  // 3.10

// Offsets that CPython's public headers have always had.
enum { OBJECT_TYPE = 8, OBJECT_SIZE = 16, TYPE_BASIC_SIZE = 32, TYPE_MEMBERS = 240 };
enum { TAG_BITS = 3, INSTRUCTION_BYTES = 2, FRAMES_READ = 200 };

typedef struct {
  const char* name;
  int type;
  ssize_t offset;
  int flags;
  const char* doc;
} Member;

static struct {
  int (*is_initialized)(void);
  int (*call_later)(int (*)(void*), void*);
  void* (*own_thread)(void);
  int (*line_at)(const void* code, int offset);
  ssize_t (*length)(const void* text);
  uint32_t (*character)(const void* text, ssize_t index);
  const void* code_type;
  ssize_t file_at, name_at, bytecode_at;
  const FrameLayout* layout;  // once it has been seen to fit
  bool is_unreadable;
} python;

#define FIND(pointer, name) ((pointer) = (__typeof__(pointer))dlsym(RTLD_DEFAULT, name))

static const char* word_at(const void* base, ssize_t offset) {
  const char* word;
  memcpy((void*)&word, (const char*)base + offset, sizeof word);
  return word;
}

static ssize_t code_member(const char* name) {
  for (const Member* each = (const Member*)word_at(python.code_type, TYPE_MEMBERS);
       each && each->name; each++) {
    if (!strcmp(each->name, name)) return each->offset;
  }
  return 0;
}

static bool python_runs(void) { return python.is_initialized && python.is_initialized(); }

// It takes the loader's lock, so the caller must not hold ours.
static void find_python(void) {
  const char* (*platform)(void);
  if (python.is_initialized || !FIND(platform, "Py_GetPlatform")) return;
  FIND(python.is_initialized, "Py_IsInitialized");
  FIND(python.call_later, "Py_AddPendingCall");
  python.is_unreadable =
      !(FIND(python.own_thread, "PyGILState_GetThisThreadState") &&
        FIND(python.line_at, "PyCode_Addr2Line") && FIND(python.length, "PyUnicode_GetLength") &&
        FIND(python.character, "PyUnicode_ReadChar") && FIND(python.code_type, "PyCode_Type") &&
        // A build without the GIL has a longer header on each object.
        word_at(python.code_type, OBJECT_TYPE) == dlsym(RTLD_DEFAULT, "PyType_Type") &&
        (python.file_at = code_member("co_filename")) && (python.name_at = code_member("co_name")));
  if (!python.is_unreadable) {
    python.bytecode_at = (ssize_t)word_at(python.code_type, TYPE_BASIC_SIZE);
  }
}

static const char* innermost_frame(const FrameLayout* layout, const void* thread) {
  const char* frame = word_at(thread, layout->in_thread);
  return frame && layout->in_c_frame >= 0 ? word_at(frame, layout->in_c_frame) : frame;
}

static const char* executable_of(const FrameLayout* layout, const char* frame) {
  const char* tagged = word_at(frame, layout->code);
  return tagged - ((uintptr_t)tagged & TAG_BITS);
}

// Returns NULL for the frames that only mark an entry into the interpreter.
static const char* code_of(const FrameLayout* layout, const char* frame) {
  const char* code = executable_of(layout, frame);
  return code && word_at(code, OBJECT_TYPE) == python.code_type ? code : NULL;
}

static uintptr_t instruction_of(const FrameLayout* layout, const char* frame) {
  uintptr_t word = (uintptr_t)word_at(frame, layout->instruction);
  return layout->has_index ? (uint32_t)word : word;
}

// Returns where a frame is in its bytecode, or -1 if that is nowhere in it.
static ssize_t offset_in(const FrameLayout* layout, const char* frame, const char* code) {
  uintptr_t instruction = instruction_of(layout, frame);
  if (layout->has_index) {
    return instruction < INT32_MAX / 2 ? (ssize_t)instruction * INSTRUCTION_BYTES : -1;
  }
  uintptr_t offset = instruction - (uintptr_t)(code + python.bytecode_at);
  return offset < (uintptr_t)word_at(code, OBJECT_SIZE) * INSTRUCTION_BYTES ? (ssize_t)offset : -1;
}

// Tells whether a layout leads from a code object that is running to the end of the stack.
static bool fits(const FrameLayout* layout, const void* thread, const Pipe* pipe) {
  if (!is_readable(pipe, word_at(thread, layout->in_thread), 2 * sizeof(void*))) return false;
  const char* frame = innermost_frame(layout, thread);
  int depth = 0;
  for (; frame && depth < FRAMES_READ; frame = word_at(frame, layout->previous), depth++) {
    if (!is_readable(pipe, frame, layout->instruction + sizeof(void*))) return false;
    const char* executable = executable_of(layout, frame);
    if (executable && !is_readable(pipe, executable, OBJECT_SIZE + sizeof(void*))) return false;
    const char* code = code_of(layout, frame);
    if (!depth && (!code || offset_in(layout, frame, code) < 0)) return false;
  }
  return depth > 0;
}

static void find_layout(const void* thread) {
  Pipe pipe;
  if (!open_pipe(&pipe)) return;
  for (size_t i = 0; i < sizeof kLayouts / sizeof *kLayouts && !python.layout; i++) {
    if (fits(&kLayouts[i], thread, &pipe)) python.layout = &kLayouts[i];
  }
  close_pipe(&pipe);
}

// Returns this thread's innermost frame, or NULL if it has none or they cannot be read.
static const char* own_frame(void) {
  enum { TRIES = 64 };  // a thread that has no frames just now says nothing about the layout
  static int tries;
  // An interpreter that is shutting down frees the frames of its daemon threads.
  const void* thread = !python.is_unreadable && python_runs() ? python.own_thread() : NULL;
  if (!thread) return NULL;
  if (!python.layout) {
    find_layout(thread);
    python.is_unreadable = !python.layout && ++tries == TRIES;
  }
  return python.layout ? innermost_frame(python.layout, thread) : NULL;
}

static const char* caller_of(const char* frame) { return word_at(frame, python.layout->previous); }

static void copy_as_utf8(char* to, size_t room, const void* text) {
  static const unsigned char kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  const char* last = to + room - sizeof(uint32_t) - 1;
  for (ssize_t i = 0, length = python.length(text); i < length && to <= last; i++) {
    uint32_t point = python.character(text, i);
    if (!point || (point >= 0xD800 && point <= 0xDFFF)) point = '?';
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *to++ = (char)(kLeads[more] | point >> 6 * more);
    while (more--) *to++ = (char)(0x80 | (point >> 6 * more & 0x3F));
  }
  *to = 0;
}
