bootdir = $(pkglibdir)/boot
dist_boot_DATA = python/boot/sitecustomize.py

EXTRA_DIST += \
	python/devpool/torch/__init__.py \
	python/devpool/torch/__main__.py \
	python/devpool/torch/_build.py \
	python/devpool/torch/_children.py \
	python/devpool/torch/_nccl.py \
	python/devpool/torch/_sizes.py \
	python/devpool/torch/csrc \
	tests/torch/common.py \
	tests/torch/scripts \
	tests/torch/test_allocator.py \
	tests/torch/test_boot.py \
	tests/torch/test_drop_in.py \
	tests/torch/test_graphs.py \
	tests/torch/test_overflow.py \
	tests/torch/test_pinned.py \
	tests/torch/test_processes.py \
	tests/torch/test_sanitizer.py \
	tests/torch/test_sleep.py \
	tests/torch/test_streams.py \
	tests/torch/torch.sh

if HAVE_CHECK
if HAVE_CXX
check_PROGRAMS += tests/torch/arena
TESTS += tests/torch/arena
tests_torch_arena_SOURCES = tests/torch/arena.cpp
tests_torch_arena_CPPFLAGS = $(test_cppflags) -I$(top_srcdir)/python/devpool/torch/csrc
tests_torch_arena_LDADD = $(CHECK_LIBS)
endif
endif

if !SANITIZED
if HAVE_PYTEST
TESTS += tests/torch/test_boot.py
endif
if HAVE_CUDART
TESTS += tests/torch/torch.sh
check_LTLIBRARIES += tests/torch/libcuda.la
tests_torch_libcuda_la_SOURCES = tests/torch/stand_in.h tests/torch/stand_in_driver.c \
	tests/torch/stand_in_runtime.c
tests_torch_libcuda_la_LDFLAGS = -shared -version-info 1 -rpath /nowhere
endif
endif

clean-local: clean-torch-adapter
.PHONY: clean-torch-adapter
clean-torch-adapter:
	rm -rf tests/torch/cache
