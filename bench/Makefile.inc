noinst_PROGRAMS += bench/worker
bench_worker_SOURCES = bench/worker.c bench/threads.c bench/threads.h bench/peers/peer.h
bench_worker_CPPFLAGS = $(tool_cppflags)
bench_worker_LDADD = $(tool_ldadd)

noinst_PROGRAMS += bench/observing
bench_observing_CPPFLAGS = $(tool_cppflags)
bench_observing_LDADD = lib/libinternal.la

noinst_PROGRAMS += bench/members
bench_members_LDADD = lib/libinternal.la

noinst_PROGRAMS += bench/scaling
bench_scaling_CPPFLAGS = $(tool_cppflags)
bench_scaling_LDADD = $(tool_ldadd)

EXTRA_DIST += bench/buffers.cu bench/launch_loop.cu
if HAVE_NVCC
if !SANITIZED
CLEANFILES += bench/buffers bench/launch_loop
check_SCRIPTS += bench/buffers bench/launch_loop
bench/buffers: bench/buffers.cu libdevpool.la $(pkginclude_HEADERS)
	$(AM_V_GEN)$(nvcc_with_devpool)
bench/launch_loop: bench/launch_loop.cu
	$(AM_V_GEN)$(MKDIR_P) bench && $(NVCC) -O2 -L$(CUDA_LIBDIR) -o $@ \
	    $(top_srcdir)/bench/launch_loop.cu
endif
endif

if HAVE_CUDART
noinst_LTLIBRARIES += bench/cuda_peers.la
bench_cuda_peers_la_SOURCES = bench/peers/cuda.c
bench_cuda_peers_la_CPPFLAGS = $(tool_cppflags)
# Without -rpath, libtool would make only a convenience library.
bench_cuda_peers_la_LDFLAGS = -module -shared -avoid-version -rpath $(abs_top_builddir)/bench \
	-R$(CUDA_LIBDIR)
bench_cuda_peers_la_LIBADD = -L$(CUDA_LIBDIR) -lcudart
endif

# These libraries' C++ interfaces change between releases, so bench/run.py asks for their plug-ins:
#   make bench/torch_peers.so TORCH_DIR=.../site-packages/torch
#   make bench/rmm_peer.so RMM_DIR=.../site-packages/librmm
#   make bench/cub_peer.so
peer_headers = bench/peers/peer.h tools/replay/allocator.h
peer_compile = $(MKDIR_P) bench && $(CXX) -std=c++20 -O2 -Wall -Wextra -shared -fPIC \
	-fvisibility=hidden -I$(top_srcdir)/include -I$(top_srcdir)/tools -o $@
peer_cuda = $(CUDA_CPPFLAGS) -L$(CUDA_LIBDIR) -lcudart -Wl,--no-undefined -Wl,-rpath,$(CUDA_LIBDIR)

bench/torch_peers.so: bench/peers/torch.cc $(peer_headers)
	@test -f "$(TORCH_DIR)/lib/libc10_cuda.so" || \
	    { echo "TORCH_DIR must be the directory of a PyTorch with CUDA" >&2; exit 1; }
	$(AM_V_CXX)$(peer_compile) -isystem "$(TORCH_DIR)/include" $(top_srcdir)/bench/peers/torch.cc \
	    -L"$(TORCH_DIR)/lib" -lc10_cuda -lc10 $(peer_cuda)

bench/rmm_peer.so: bench/peers/rmm.cc $(peer_headers)
	@test -f "$(RMM_DIR)/lib64/librmm.so" || \
	    { echo "RMM_DIR must be the directory of the Python package librmm" >&2; exit 1; }
	$(AM_V_CXX)$(peer_compile) -DNDEBUG \
	    -isystem "$(RMM_DIR)/include" -isystem "$(RMM_DIR)/include/rapids" \
	    -isystem "$(RMM_DIR)/../rapids_logger/include" $(top_srcdir)/bench/peers/rmm.cc \
	    -L"$(RMM_DIR)/lib64" -lrmm -L"$(RMM_DIR)/../rapids_logger/lib64" -lrapids_logger $(peer_cuda)

# CUDA 13 moved CUB to include/cccl.
bench/cub_peer.so: bench/peers/cub.cc $(peer_headers)
	$(AM_V_CXX)$(peer_compile) -isystem $(CUDA_LIBDIR)/../include/cccl \
	    $(top_srcdir)/bench/peers/cub.cc $(peer_cuda)

CLEANFILES += bench/cub_peer.so bench/rmm_peer.so bench/torch_peers.so
EXTRA_DIST += bench/README.md bench/peers/cub.cc bench/peers/rmm.cc bench/peers/torch.cc \
	bench/chart.py bench/fit.py bench/measure.py bench/report.py bench/results.py bench/run.py \
	bench/speed.py bench/study.py bench/synthetic.py bench/training.py bench/training_worker.py \
	bench/pinned.py bench/tensor_calls.cpp bench/tensor_calls.py bench/workers.py \
	bench/cliffs.py bench/cliffs_worker.py bench/sending.py bench/sections.py \
	bench/sleep.py bench/sleep_worker.py bench/swap.py bench/swap_worker.py bench/weights.py
