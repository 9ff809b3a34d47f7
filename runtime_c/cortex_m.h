/* What the Cortex-M targets share. */

/* GCC's first scheduler moves an unrolled loop's loads to its start, where they push the sums out of the registers. */
#ifndef STRATA_TUNING
#ifdef __clang__
#define STRATA_TUNING
#else
#define STRATA_TUNING __attribute__((optimize("no-schedule-insns", "no-tree-pre", "no-tree-loop-distribute-patterns")))
#endif
#endif
