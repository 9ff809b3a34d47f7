/* What the Cortex-M targets share. */

/* GCC's first scheduler moves an unrolled loop's loads to its start, where they push the sums out of the registers.
 * It holds for the whole file, since GCC inlines no function that has other options than its caller. */
#ifndef STRATA_TUNING
#ifndef __clang__
#pragma GCC optimize("no-schedule-insns", "no-tree-pre", "no-tree-loop-distribute-patterns")
#endif
#define STRATA_TUNING
#endif
