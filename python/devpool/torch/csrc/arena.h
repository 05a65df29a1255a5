// The address ranges of one of PyTorch's private pools. Graphs replay into these addresses, and
// torch.compile puts blocks back where they once were, so segments stay put and are shared with
// nothing else. This knows only addresses, and has no lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <tuple>
#include <vector>

namespace devpool_torch
{

// Where a segment came from.
enum class Origin : uint8_t {
    PAGES,  // a block of devpool's
    WHOLE,  // one that is an allocation of the driver's, unless it is to move
    SOURCE, // the MemPool's own allocator
    SAVER,  // torch_memory_saver's cudaMalloc
};

class Arena
{
  public:
    struct Segment {
        uintptr_t start;
        size_t size;
        void *stream; // the only one that reuses it, since nothing here is fenced
        bool small;
        Origin origin = Origin::PAGES;
        const void *region = nullptr; // it sleeps with that, so no other's blocks lie in it
        bool captured = false;        // a graph may hold addresses in it
        int serial = 0; // NCCL registers segments in the order in which they were made
    };

    // If false, a block takes a whole segment.
    bool splits = true;

    void add(const Segment &segment)
    {
        segments_.emplace(segment.start, segment).first->second.serial = added_++;
        mark_free(segment.start, {segment.size, segment.start});
    }

    // The best fit, or 0.
    uintptr_t take(size_t size, void *stream, bool small, Origin origin = Origin::PAGES,
                   const void *region = nullptr)
    {
        Kind kind{reinterpret_cast<uintptr_t>(stream), small, origin,
                  reinterpret_cast<uintptr_t>(region)};
        auto fit = by_size_.lower_bound({kind, size, 0});
        if (fit == by_size_.end() || std::get<Kind>(*fit) != kind)
            return 0;
        uintptr_t start = std::get<2>(*fit);
        take_at(start, size);
        return start;
    }

    // False, with nothing changed, unless all of those bytes are free.
    bool take_at(uintptr_t start, size_t size)
    {
        auto around = free_.upper_bound(start);
        if (around == free_.begin())
            return false;
        auto [from, range] = *--around;
        uintptr_t end = from + range.size;
        if (start >= end || size > end - start)
            return false;
        unmark_free(around);
        if (!splits)
            size = end - start;
        if (from < start)
            mark_free(from, {start - from, range.segment});
        if (start + size < end)
            mark_free(start + size, {end - start - size, range.segment});
        taken_.emplace(start, Range{size, range.segment});
        return true;
    }

    void give(uintptr_t start)
    {
        Range range = taken_.at(start);
        taken_.erase(start);
        auto next = free_.find(start + range.size);
        if (next != free_.end() && next->second.segment == range.segment) {
            range.size += next->second.size;
            unmark_free(next);
        }
        auto before = free_.lower_bound(start);
        if (before != free_.begin() && (--before)->second.segment == range.segment &&
            before->first + before->second.size == start) {
            start = before->first;
            range.size += before->second.size;
            unmark_free(before);
        }
        mark_free(start, range);
    }

    // Marks the segments that hold a block now.
    void mark_captured()
    {
        for (auto &[start, segment] : segments_)
            segment.captured |= !is_empty(segment);
    }

    // Removes the segments that hold no block, and that `chosen` accepts if it is given.
    std::vector<Segment>
    take_empty_segments(const std::function<bool(const Segment &)> &chosen = {})
    {
        std::vector<Segment> empty;
        for (auto at = segments_.begin(); at != segments_.end();) {
            if (!is_empty(at->second) || (chosen && !chosen(at->second))) {
                ++at;
                continue;
            }
            unmark_free(free_.find(at->first));
            empty.push_back(at->second);
            at = segments_.erase(at);
        }
        return empty;
    }

    const std::map<uintptr_t, Segment> &segments() const
    {
        return segments_;
    }

    // Calls visit(start, size, taken) on each range of a segment, in address order.
    template <typename Visit> void walk(const Segment &segment, Visit visit) const
    {
        for (uintptr_t at = segment.start; at < segment.start + segment.size;) {
            auto block = taken_.find(at);
            bool taken = block != taken_.end();
            size_t size = taken ? block->second.size : free_.at(at).size;
            visit(at, size, taken);
            at += size;
        }
    }

  private:
    struct Range {
        size_t size;
        uintptr_t segment;
    };
    using Ranges = std::map<uintptr_t, Range>;
    using Kind = std::tuple<uintptr_t, bool, Origin, uintptr_t>; // stream, small, region
    using Key = std::tuple<Kind, size_t, uintptr_t>;             // size, start

    Key key(uintptr_t start, const Range &range) const
    {
        const Segment &segment = segments_.at(range.segment);
        Kind kind{reinterpret_cast<uintptr_t>(segment.stream), segment.small, segment.origin,
                  reinterpret_cast<uintptr_t>(segment.region)};
        return {kind, range.size, start};
    }

    bool is_empty(const Segment &segment) const
    {
        auto range = free_.find(segment.start);
        return range != free_.end() && range->second.size == segment.size;
    }

    void mark_free(uintptr_t start, const Range &range)
    {
        free_.emplace(start, range);
        by_size_.insert(key(start, range));
    }

    void unmark_free(Ranges::iterator range)
    {
        by_size_.erase(key(range->first, range->second));
        free_.erase(range);
    }

    std::map<uintptr_t, Segment> segments_;
    Ranges free_, taken_;
    std::set<Key> by_size_;
    int added_ = 0;
};

} // namespace devpool_torch
