/* Included before a model's C, this gives it the threads of sanitized.c in place of OpenMP's. */
int sanitized_thread(void);
void sanitized_barrier(void);

#define STRATA_THREAD sanitized_thread()
#define STRATA_THREADS TEAM
#define STRATA_BARRIER sanitized_barrier();
