// Keeping PyTorch's own lasting memory out of regions. It makes some on first use, and then shares
// it among all code, which must go on working while that region sleeps. The allocator is not told
// what a block is for, so it looks at who is calling.
#include "allocator.h"
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

namespace devpool_torch
{

namespace
{

struct Code {
    uintptr_t start = 0, size = 0;

    bool holds(const void *address) const
    {
        return reinterpret_cast<uintptr_t>(address) - start < size;
    }
};

// The functions that make such memory, and the code of the library that they are in.
struct Makers {
    std::vector<Code> functions;
    Code library;

    Makers()
    {
        void *torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
        for (const char *name : {
                 // cuBLAS's workspaces
                 "_ZN2at4cuda24getCurrentCUDABlasHandleEv",
                 "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
                 "_ZN2at4cuda22getCUDABlasLtWorkspaceEv",
                 // the seed and offset that all graphs read their random numbers by
                 "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode",
                 "_ZN2at4cuda9CUDAGraph24register_generator_stateERKNS_9GeneratorE",
                 "_ZN2at17CUDAGeneratorImpl14register_graphEPNS_4cuda9CUDAGraphE",
                 // the state of dropout in recurrent layers
                 ("_ZN2at6native25_cudnn_init_dropout_stateEdblSt8optionalIN3c1010ScalarTypeEES1_"
                  "INS2_6LayoutEES1_INS2_6DeviceEES1_IbE"),
             }) {
            Dl_info info;
            void *function = torch_cuda ? dlsym(torch_cuda, name) : nullptr, *symbol = nullptr;
            if (function && dladdr1(function, &info, &symbol, RTLD_DL_SYMENT) && symbol)
                functions.push_back({reinterpret_cast<uintptr_t>(function),
                                     static_cast<const ElfW(Sym) *>(symbol)->st_size});
        }
        if (!functions.empty())
            dl_iterate_phdr(find_library, this);
    }

    static int find_library(dl_phdr_info *object, size_t, void *arg)
    {
        auto *self = static_cast<Makers *>(arg);
        for (int i = 0; i < object->dlpi_phnum; i++) {
            Code segment{object->dlpi_addr + object->dlpi_phdr[i].p_vaddr,
                         object->dlpi_phdr[i].p_memsz};
            if (object->dlpi_phdr[i].p_type == PT_LOAD &&
                segment.holds(reinterpret_cast<void *>(self->functions[0].start)))
                self->library = segment;
        }
        return self->library.size != 0;
    }
};

} // namespace

// Walking the stack takes microseconds, so that is done only where it can tell something. A
// workspace is asked for directly, and not as a tensor; a seed is a tensor of one integer; and
// dropout's state, which is made again after each seeding, has a size that no ordinary tensor has
// had.
bool is_for_all_code(size_t size, const void *caller)
{
    static const auto *makers = new Makers;
    static std::array<std::atomic<size_t>, 4093> ordinary_sizes;
    std::atomic<size_t> &slot = ordinary_sizes[size % ordinary_sizes.size()];
    bool is_new = slot.load(std::memory_order_relaxed) != size;
    std::array<void *, 32> frames{};
    int depth = is_new || size == sizeof(int64_t) ? int(frames.size())
                : makers->library.holds(caller)   ? 8
                                                  : 0;
    bool found =
        depth &&
        std::any_of(frames.begin(), frames.begin() + backtrace(frames.data(), depth),
                    [](const void *frame) {
                        return std::any_of(makers->functions.begin(), makers->functions.end(),
                                           [&](const Code &code) { return code.holds(frame); });
                    });
    if (is_new && !found)
        slot.store(size, std::memory_order_relaxed);
    return found;
}

} // namespace devpool_torch
