// What the tests of the C++ header share.
#ifndef TESTS_CPP_EXPECT_HPP
#define TESTS_CPP_EXPECT_HPP

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <devpool/devpool.h>
#include <devpool/devpool.hpp>

#define EXPECT(...) expect((__VA_ARGS__), __LINE__, #__VA_ARGS__)

constexpr std::size_t MIB = std::size_t{1} << 20;
constexpr int SKIPPED = 77;

inline void expect(bool holds, int line, const char *text)
{
    if (holds)
        return;
    std::printf("line %d: %s (%s)\n", line, text, devpool_last_error());
    std::exit(1);
}

inline devpool_pool_stats stats_of(devpool_pool *pool)
{
    devpool_pool_stats stats{};
    stats.struct_size = sizeof stats;
    devpool::check(devpool_pool_get_stats(pool, &stats));
    return stats;
}

template <class Exception, class Call> bool throws(const char *words, Call call)
{
    try {
        (void)call();
    } catch (const Exception &exception) {
        return std::strstr(exception.what(), words) != nullptr;
    }
    return false;
}

#endif
