noinst_PROGRAMS += bench/worker
bench_worker_SOURCES = bench/worker.c bench/peers/peer.h
bench_worker_CPPFLAGS = $(tool_cppflags)
bench_worker_LDADD = $(tool_ldadd)

noinst_PROGRAMS += bench/observing
bench_observing_CPPFLAGS = $(tool_cppflags)
bench_observing_LDADD = lib/libinternal.la

if HAVE_CUDART
noinst_LTLIBRARIES += bench/cuda_peers.la
bench_cuda_peers_la_SOURCES = bench/peers/cuda.c
bench_cuda_peers_la_CPPFLAGS = $(tool_cppflags)
# Without -rpath, libtool would make only a convenience library.
bench_cuda_peers_la_LDFLAGS = -module -shared -avoid-version -rpath $(abs_top_builddir)/bench \
	-R$(CUDA_LIBDIR)
bench_cuda_peers_la_LIBADD = -L$(CUDA_LIBDIR) -lcudart
endif

# PyTorch's C++ interface changes between releases, so this is built only on request:
#   make bench/torch_peers.so TORCH_DIR=.../site-packages/torch
bench/torch_peers.so: bench/peers/torch.cc bench/peers/peer.h tools/replay/allocator.h
	@test -f "$(TORCH_DIR)/lib/libc10_cuda.so" || \
	    { echo "TORCH_DIR must be the directory of a PyTorch with CUDA" >&2; exit 1; }
	@$(MKDIR_P) bench
	$(AM_V_CXX)$(CXX) -std=c++20 -O2 -Wall -Wextra -shared -fPIC -fvisibility=hidden \
	    -I$(top_srcdir)/include -I$(top_srcdir)/tools $(CUDA_CPPFLAGS) \
	    -isystem "$(TORCH_DIR)/include" $(top_srcdir)/bench/peers/torch.cc -o $@ \
	    -L"$(TORCH_DIR)/lib" -lc10_cuda -lc10 -L$(CUDA_LIBDIR) -lcudart -Wl,--no-undefined

CLEANFILES += bench/torch_peers.so
EXTRA_DIST += bench/README.md bench/peers/torch.cc \
	bench/measure.py bench/report.py bench/run.py bench/sections.py bench/training.py \
	bench/training_worker.py bench/workers.py
