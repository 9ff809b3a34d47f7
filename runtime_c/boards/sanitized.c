/* Makes one call for the host under a sanitizer. The file `memory` is as for call.c, and so is call.h, which also has
 * the arguments' ALIGNMENTS, which of them are WRITTEN, and the number of CALLERS.
 *
 * Each argument gets a block of its own that is just its size. Callers run at once, and share what is only read.
 */
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"

static union {
    struct {
        uint64_t resets, seed, status, instructions, stack, offsets[ARGUMENT_COUNT], sizes[ARGUMENT_COUNT];
    } request;
    unsigned char bytes[MEMORY_SIZE];
} memory;

static const size_t alignments[] = {ALIGNMENTS};
static const int written[] = {WRITTEN};
static struct caller {
    void *pointers[ARGUMENT_COUNT];
    pthread_t thread;
    int status;
} callers[CALLERS];

#if CALLERS > 1
/* The block ends at a page that cannot be touched, which stops the vector built-ins that no sanitizer follows. */
static void *allocate(size_t bytes, size_t alignment) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (bytes / page + 1) * page;
    char *const start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) abort();
    return start + (room - bytes) / alignment * alignment;
}
#else
/* The block is aligned as little as the header and AddressSanitizer allow. */
static void *allocate(size_t bytes, size_t alignment) {
    const size_t skew = alignment < 8 ? 8 : alignment;
    void *start;
    if (posix_memalign(&start, 128, skew + bytes)) abort();
    __asan_poison_memory_region(start, skew);
    return (char *)start + skew;
}
#endif

static void *call(void *argument) {
    struct caller *const caller = argument;
    void **const pointers = caller->pointers;
    if (memory.request.resets) {
        RESET;
    } else {
        caller->status = RUN;
    }
    return NULL;
}

int main(void) {
    FILE *const file = fopen("memory", "r+b");
    const size_t size = file ? fread(memory.bytes, 1, sizeof memory.bytes, file) : 0;
    if (!size) return 1;
    for (int c = 0; c < CALLERS; c++) {
        for (int n = 0; n < ARGUMENT_COUNT; n++) {
            const size_t bytes = (size_t)memory.request.sizes[n];
            const void *const given = memory.bytes + memory.request.offsets[n];
            callers[c].pointers[n] =
                c && !written[n] ? callers[0].pointers[n] : memcpy(allocate(bytes, alignments[n]), given, bytes);
        }
    }
    for (int c = 0; c < CALLERS; c++) {
        if (pthread_create(&callers[c].thread, NULL, call, &callers[c])) return 1;
    }
    for (int c = 0; c < CALLERS; c++) pthread_join(callers[c].thread, NULL);
    for (int n = 0; n < ARGUMENT_COUNT; n++) {
        memcpy(memory.bytes + memory.request.offsets[n], callers[0].pointers[n], (size_t)memory.request.sizes[n]);
    }
    memory.request.status = (uint64_t)callers[0].status;
    return fseek(file, 0, SEEK_SET) || fwrite(memory.bytes, 1, size, file) != size || fclose(file);
}
