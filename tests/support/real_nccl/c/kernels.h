#pragma once

#include <stddef.h>

void notice_pinned_memory(void* memory, size_t size);
int launch_kernel(void);
