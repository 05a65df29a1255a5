// A lock for the allocator's table. Taking and dropping it is one atomic operation, where a mutex
// needs two. A waiter soon sleeps, since a snapshot holds the lock for long.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace devpool_torch
{

class SpinLock
{
  public:
    void lock()
    {
        while (taken_.exchange(true, std::memory_order_acquire))
            wait();
    }

    void unlock()
    {
        taken_.store(false, std::memory_order_release);
    }

  private:
    [[gnu::noinline]] void wait() const
    {
        constexpr int SPINS = 1000, YIELDS = 100;
        for (int tries = 0; taken_.load(std::memory_order_relaxed);) {
            if (tries == SPINS + YIELDS)
                std::this_thread::sleep_for(std::chrono::microseconds(50));
            else if (++tries > SPINS)
                std::this_thread::yield();
        }
    }

    std::atomic<bool> taken_{false};
};

} // namespace devpool_torch
