malloc_tests = tests/malloc/test_malloc
check_PROGRAMS += $(malloc_tests)
TESTS += $(malloc_tests)
gpu_test_programs += $(malloc_tests)

tests_malloc_test_malloc_CPPFLAGS = $(test_cppflags)
tests_malloc_test_malloc_LDADD = $(test_ldadd)
