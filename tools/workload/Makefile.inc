# What the command shares with the tests and the benchmarks.
noinst_LTLIBRARIES += tools/libworkload.la
tools_libworkload_la_CPPFLAGS = $(tool_cppflags)
tools_libworkload_la_SOURCES = tools/workload/sim.c tools/workload/workload.h

if HAVE_CUDA
tools_libworkload_la_SOURCES += tools/workload/cuda.c
else
tools_libworkload_la_SOURCES += tools/workload/cuda_absent.c
endif
