// Runs work on torch's own OpenMP threads, so that the two never compete for cores.
#pragma once
#include <pthread.h>
#include <sched.h>

#include "hardware.h"

namespace gpuscan {

// gpuscan/backends/cpu/threads.py fills it in.
struct ThreadPool {
  void (*run_on_all)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*size)();
  Index is_forked;

  // Waking a thread must cost little beside its share. After a fork, threads have to be started.
  int threads_for(Index elements) const {
    const Index least = is_forked ? 1 << 19 : 1 << 15;
    return run_on_all && elements >= 2 * least ? min(size(), elements / least) : 1;
  }

  // It may run on more threads than are asked for, or on fewer.
  void run(void (*work)(void*), void* argument, int threads) const {
    if (threads == 1) return work(argument);
    // OpenMP ends the threads that a smaller team leaves out, and torch would have to start them again.
    if (!is_forked) return run_on_all(work, argument, 0, 0);
    // It would wait for ever on threads that the fork left behind. A new thread gets a team of its own.
    auto lead = [&] { run_on_all(work, argument, threads, 0); };
    auto start = [](void* given) -> void* { return (*static_cast<decltype(lead)*>(given))(), nullptr; };
    pthread_t leader;
    if (pthread_create(&leader, nullptr, start, &lead) == 0) pthread_join(leader, nullptr);
    else work(argument);
  }
};

}  // namespace gpuscan
