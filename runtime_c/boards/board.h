/* What start.c offers to a program on one of QEMU's MPS boards. */
#ifndef BOARD_H
#define BOARD_H

#include <stdint.h>

extern volatile uint32_t board_fpga[]; /* from the linker script */

/* The board's two counters: one that is exact and wraps within minutes, and one that says how often it has. */
typedef struct {
    uint32_t ticks, centiseconds;
} board_time;

static inline board_time board_now(void) {
    const board_time now = {board_fpga[6], board_fpga[5]};
    return now;
}

/* The instructions run between two times, if QEMU was started with -icount shift=7. It models no timing. */
uint64_t board_instructions(board_time start, board_time stop);

/* The same as a clock for --profile: it wraps at 32 bits, and must be read at least every 500 million instructions. */
uint32_t board_clock(void);

/* Marks the stack below the caller's frame. */
void board_mark_stack(void);

/* The most bytes below the caller's frame that were written since the same function called board_mark_stack. */
uint32_t board_stack_used(void);

#endif
