# Python cannot load a sanitized library.
package_tests = \
	tests/python/test_adapters.py \
	tests/python/test_buffers.py \
	tests/python/test_gpu.py \
	tests/python/test_package.py \
	tests/python/test_sleep.py

if HAVE_PYTEST
TESTS += tests/python/test_convert.py
if !SANITIZED
TESTS += $(package_tests)
if HAVE_CUDA
TESTS += tests/python/test_wheel.py
endif
endif
endif
EXTRA_DIST += $(package_tests) tests/python/conftest.py tests/python/processes.py \
	tests/python/test_convert.py tests/python/test_wheel.py
